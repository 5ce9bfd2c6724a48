"""Receives NOTIFY for the workers. They also poll, so a lost notification only adds latency."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import psycopg

from sendoff.core.text import get_first_line
from sendoff.errors import StoreError
from sendoff.stores.postgres.connections import ConnectionSource
from sendoff.stores.postgres.libpq import PostgresConnection

HEALTH_CHECK_INTERVAL = 10.0
STOP_CHECK_INTERVAL = 0.25
RECONNECT_DELAY = 1.0
STATEMENT_TIMEOUT = 5.0
PROBE_TIMEOUT = 2.0

_GET_NOTIFY_SETTING = b"SELECT current_setting('sendoff.notify', true)"
_GET_BACKEND_PID = b"SELECT pg_backend_pid()"


def run_listener(
    connections: ConnectionSource,
    on_notification: Callable[[], None],
    stopped: threading.Event,
    set_is_listening: Callable[[bool], None],
) -> None:
    """Call `on_notification` for each NOTIFY until `stopped` is set, reconnecting after errors.

    Returns at once if a pooler in transaction mode makes LISTEN unusable.
    """
    while not stopped.is_set():
        with suppress(StoreError, psycopg.Error), closing(connections.connect()) as connection:
            is_enabled = connection.execute(_GET_NOTIFY_SETTING, None, STATEMENT_TIMEOUT) != b"off"
            is_supported = supports_listen(connection, connections)
            set_is_listening(is_enabled and is_supported)
            if not is_supported:
                return
            _receive_notifications(connection, on_notification, stopped)
        set_is_listening(stopped.is_set())
        stopped.wait(RECONNECT_DELAY)


def supports_listen(connection: PostgresConnection, connections: ConnectionSource) -> bool:
    """Return whether LISTEN works on `connection`: directly, or through a session-mode pooler."""
    if not connection.is_pooled:
        return True
    try:
        # Two clients on one backend prove transaction mode, without leaving a LISTEN on it.
        backend_pid = connection.execute(_GET_BACKEND_PID, None, STATEMENT_TIMEOUT)
        if backend_pid == connections.execute(_GET_BACKEND_PID, None, STATEMENT_TIMEOUT):
            return False
        channel = f"sendoff_probe_{secrets.token_hex(8)}".encode()
        connection.execute(b"LISTEN " + channel, None, STATEMENT_TIMEOUT)
        connections.execute(b"NOTIFY " + channel, None, STATEMENT_TIMEOUT)
        was_notified = connection.has_input(PROBE_TIMEOUT)
        connection.execute(b"UNLISTEN " + channel, None, STATEMENT_TIMEOUT)
    except psycopg.Error as error:
        raise StoreError(
            f"cannot test LISTEN on {connections.display_name}: {get_first_line(str(error))}"
        ) from None
    return was_notified


def _receive_notifications(
    connection: PostgresConnection, on_notification: Callable[[], None], stopped: threading.Event
) -> None:
    next_check_at = 0.0
    while not stopped.is_set():
        if time.monotonic() >= next_check_at:
            # Repeating the statement detects a half-open connection.
            connection.execute(b"LISTEN sendoff", None, STATEMENT_TIMEOUT)
            next_check_at = time.monotonic() + HEALTH_CHECK_INTERVAL
            on_notification()
        elif connection.wait_for_notification(STOP_CHECK_INTERVAL):
            on_notification()
