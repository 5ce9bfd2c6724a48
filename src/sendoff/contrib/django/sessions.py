"""Discards the state that a job leaves on its thread's database connections."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error, connections
from django.db.backends.dummy.base import DatabaseWrapper
from django.db.backends.signals import connection_created

# DISCARD ALL without DEALLOCATE, which would invalidate the driver's prepared statements.
_RESET_SESSION = (
    "CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; UNLISTEN *; "
    "SELECT pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES"
)
# What `connect()` stores on a DatabaseWrapper.
_CONNECTION_ATTRIBUTES = (
    "connection",
    "autocommit",
    "close_at",
    "health_check_enabled",
    "isolation_level",
)
# The attributes with which Django itself tracks a connection and its transaction.
_DJANGO_ATTRIBUTES = frozenset({*vars(DatabaseWrapper({})), *_CONNECTION_ATTRIBUTES})
_READ_SETTINGS = (
    "SELECT string_agg("
    "format('SELECT set_config(%L, %L, false);', name, current_setting(name)), '') "
    "FROM unnest(ARRAY['role', 'search_path', 'TimeZone']) AS name"
)


@contextmanager
def restore_connection(wrapper: Any) -> Iterator[None]:
    """Undo a job's changes to a connection that its caller keeps using.

    This covers the wrapper's own attributes, and PostgreSQL's role, search path and time zone.
    """
    driver: Any = wrapper.connection if wrapper.vendor == "postgresql" else None
    script = driver.execute(_READ_SETTINGS).fetchone()[0] if _is_usable(driver) else None
    attributes = {name: vars(wrapper)[name] for name in vars(wrapper).keys() - _DJANGO_ATTRIBUTES}
    try:
        yield
    finally:
        for name in vars(wrapper).keys() - _DJANGO_ATTRIBUTES:
            del vars(wrapper)[name]
        vars(wrapper).update(attributes)
        if script and wrapper.connection is driver and _is_usable(driver):
            driver.execute(script, prepare=False)


def _is_usable(driver: Any) -> bool:
    return driver is not None and driver.info.transaction_status.name in ("IDLE", "INTRANS")


def reset_connections(*, keep_open: bool) -> None:
    """Give this thread's next job new DatabaseWrappers, and sessions in their initial state.

    Backends such as django-tenants keep state on the wrapper, which outlives `close()`.
    A persistent PostgreSQL connection moves to the new wrapper if `keep_open` is true.
    """
    wrapper: Any
    for wrapper in connections.all(initialized_only=True):
        if wrapper.vendor == "sqlite" and wrapper.is_in_memory_db():
            continue  # Its data exists only as long as its connection.
        del connections[wrapper.alias]
        is_pooled = bool(getattr(wrapper, "pool", None))
        if wrapper.connection is not None and not is_pooled:
            wrapper.close_if_unusable_or_obsolete()
        if (keep_open or is_pooled) and _reset_session(wrapper) and not is_pooled:
            _move_to_new_wrapper(wrapper)
        else:
            wrapper.close()


def _reset_session(wrapper: Any) -> bool:
    """Reset an open PostgreSQL session. Returns whether it can be used again."""
    if wrapper.vendor != "postgresql" or (driver := wrapper.connection) is None:
        return False
    # Only a new connection repeats the setup that a custom `get_new_connection` performs.
    is_custom = not wrapper.get_new_connection.__module__.startswith("django.")
    if driver.autocommit and not wrapper.in_atomic_block and (wrapper.pool or not is_custom):
        script = _RESET_SESSION
        if zone := wrapper.timezone_name:  # This saves `_configure_connection` a round trip.
            script += "; SET TIME ZONE '{}'".format(zone.replace("'", "''"))
        with suppress(Error), wrapper.wrap_database_errors:
            driver.execute(script, prepare=False)
            wrapper._configure_connection(driver)
            return True
    driver.close()
    return False


def _move_to_new_wrapper(previous: Any) -> None:
    wrapper = connections[previous.alias]
    vars(wrapper).update({name: getattr(previous, name) for name in _CONNECTION_ATTRIBUTES})
    previous.connection = None
    try:
        wrapper.init_connection_state()
        # As on each checkout from Django's pool, receivers apply their session settings.
        connection_created.send(sender=type(wrapper), connection=wrapper)
    except Exception:
        # The job has already ended. The next job reconnects, and fails if the error persists.
        wrapper.close()
