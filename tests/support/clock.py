"""Replaces a store's clock with a frozen clock that the test advances."""

from datetime import UTC, datetime, timedelta

import psycopg

START = datetime(2030, 1, 1, tzinfo=UTC)


class Clock:
    def __init__(self, app, url):
        self._url = url if url.startswith("postgresql") else None
        self.now = START
        if self._url:
            # Create the schema through another App, so that `app` stays unconnected.
            creator = type(app)(url)
            creator.status()
            creator.close()
            self._execute("CREATE TABLE public.test_clock AS SELECT %s AS now", START)
            self._execute(
                "CREATE OR REPLACE FUNCTION sendoff.now() RETURNS timestamptz LANGUAGE sql "
                "AS 'SELECT now FROM public.test_clock'"
            )
        else:
            app._producer.store.clock = lambda: self.now.timestamp()

    def advance(self, seconds):
        self.set(self.now + timedelta(seconds=seconds))

    def set(self, now):
        self.now = now.astimezone(UTC)
        if self._url:
            self._execute("UPDATE public.test_clock SET now = %s", self.now)

    def _execute(self, sql, *parameters):
        with psycopg.connect(self._url) as connection:
            connection.execute(sql, parameters or None)
