"""Wraps handlers so that each job starts with clean Django connections and request state."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import UTC
from functools import partial
from inspect import isawaitable
from typing import Any, cast

from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.conf import settings
from django.db import DatabaseError, close_old_connections, reset_queries
from django.urls import set_script_prefix, set_urlconf
from django.utils import timezone, translation
from msgspec.structs import replace

from sendoff.contrib.django.database import DjangoConnectionProvider
from sendoff.contrib.django.sessions import reset_connections, restore_connection
from sendoff.core.codec import Codec
from sendoff.worker.config import Handler

type CallWrapper = Callable[[Callable[[], Any]], Any]


class _WrappingCodec:
    """A proxy for `codec` that passes each handler call to `wrap_call`."""

    def __init__(self, codec: Codec, wrap_call: CallWrapper) -> None:
        self._codec = codec
        self._wrap_call = wrap_call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codec, name)

    def call_handler(self, payload: str) -> Any:
        return self._wrap_call(partial(self._codec.call_handler, payload))

    def call_batch_handler(self, payloads: list[str]) -> Any:
        return self._wrap_call(partial(self._codec.call_batch_handler, payloads))


def _wrap_calls(handler: Handler, wrap_call: CallWrapper) -> Handler:
    return replace(handler, codec=cast(Codec, _WrappingCodec(handler.codec, wrap_call)))


@contextmanager
def reset_request_state() -> Iterator[None]:
    """A hook that starts a job with the settings' language, time zone, URL conf and script prefix.

    Each job has its own copy of the context, so the caller of `drain` keeps its values.
    """
    # Each value is set first: asgiref does not delete one that was inherited from another thread,
    # but makes it visible again after `sync_to_async`.
    translation.activate(settings.LANGUAGE_CODE)
    translation.deactivate()
    timezone.activate(UTC)
    timezone.deactivate()
    set_urlconf(__name__)
    set_urlconf(None)
    set_script_prefix(settings.FORCE_SCRIPT_NAME or "/")
    yield


def wrap_worker_handler(handler: Handler) -> Handler:
    """Return `handler` with the connection handling that Django applies to each request."""
    if handler.is_async:
        # It has a thread and a connection as a sync handler does, so it starts as one, and
        # counts towards max_concurrency. Its coroutine still runs on the event loop.
        handler = replace(_wrap_calls(handler, _run_with_dedicated_thread), is_async=False)
    if handler.awaits_hooks:
        return handler
    # It comes first, so that the project's own hooks can use the database too.
    return replace(handler, hooks=(_manage_connections, *handler.hooks))


@contextmanager
def _manage_connections() -> Iterator[None]:
    reset_queries()
    close_old_connections()
    try:
        yield
    finally:
        reset_connections(keep_open=True)


async def _run_with_dedicated_thread(call: Callable[[], Awaitable[Any]]) -> Any:
    # Otherwise the queries of all async jobs would be serialized on one thread's connection.
    async with ThreadSensitiveContext():
        try:
            return await call()
        finally:
            await sync_to_async(reset_connections)(keep_open=False)


def wrap_inline_handler(database: DjangoConnectionProvider, handler: Handler) -> Handler:
    """Return `handler` for running in the caller's thread, whose connections must stay open."""

    def wrap_call(call: Callable[[], Any]) -> Any:
        if asyncio._get_running_loop():  # An async test awaits its handlers itself.
            return call()
        with restore_connection(database.connection), _isolate_in_savepoint(database):
            result = call()
            return async_to_sync(_await_result)(result) if isawaitable(result) else result

    # For a sync caller, `wrap_call` runs the handler to its end outside any event loop.
    awaits_hooks = handler.awaits_hooks and asyncio._get_running_loop() is not None
    return _wrap_calls(replace(handler, awaits_hooks=awaits_hooks), wrap_call)


@contextmanager
def _isolate_in_savepoint(database: DjangoConnectionProvider) -> Iterator[None]:
    """Keep a job's failed query from aborting the caller's transaction."""
    connection = database.connection
    savepoint = connection.savepoint() if connection.in_atomic_block else None
    try:
        yield
    finally:
        if savepoint:
            try:
                connection.savepoint_commit(savepoint)
            except DatabaseError:
                connection.set_rollback(False)
                connection.savepoint_rollback(savepoint)


async def _await_result(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
