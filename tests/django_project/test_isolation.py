"""Each job starts with Django's default state, whatever the previous job left."""

from contextlib import contextmanager

import pytest
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from django.tasks import task
from django.test import override_settings
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation

from sendoff.contrib.django.project import app_state
from sendoff.testing import Sandbox
from tests.django_project.library import tasks
from tests.django_project.test_backend import drain_and_refresh

pytestmark = pytest.mark.stores("sqlite")


def swap_request_state():
    """Return the current state, and leave another one active."""
    state = [
        translation.get_language(),
        timezone.get_current_timezone_name(),
        get_urlconf(),
        get_script_prefix(),
    ]
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    set_urlconf("tenant.urls")
    set_script_prefix("/tenant")
    return state


@task
def swap_state():
    return swap_request_state()


@task
async def aswap_state():
    return swap_request_state()


@task(retry=tasks.NO_RETRY)
def swap_session():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_backend_pid(), current_setting('search_path'), current_setting('TimeZone'), "
            "coalesce(current_setting('app.tenant', true), ''), current_setting('app.region'), "
            "to_regclass('pg_temp.scratch')"
        )
        state = [*cursor.fetchone(), getattr(connection, "schema_name", None)]
        cursor.execute(
            "SET search_path = acme; SET TIME ZONE 'Asia/Tokyo'; SET app.tenant = 7; "
            "SET app.region = 'other'; CREATE TEMP TABLE scratch ()"
        )
    connection.schema_name = "acme"
    return state


@task
def swap_wrapper_state():
    previous = getattr(connection, "schema_name", None)
    connection.schema_name = "acme"
    return previous


@contextmanager
def set_region_on_connect():
    def set_region(connection, **_):
        with connection.cursor() as cursor:
            cursor.execute("SET app.region = 'eu'")

    connection_created.connect(set_region)
    try:
        yield
    finally:
        connection_created.disconnect(set_region)


@pytest.mark.parametrize("in_callers_thread", [False, True])
def test_job_starts_with_the_default_request_state(app, in_callers_thread):
    app.queue("default", concurrency=1)
    results = [variant.enqueue() for variant in (swap_state, aswap_state) for _ in range(2)]
    with override_settings(FORCE_SCRIPT_NAME="/shop"), translation.override("fr"):
        drain = transaction.atomic(app.drain) if in_callers_thread else app.drain
        drain()
        assert translation.get_language() == "fr"
    for result in results:
        result.refresh()
        assert result.return_value == ["en-us", "America/Chicago", None, "/shop/"]


def test_job_does_not_inherit_attributes_of_the_database_wrapper(app):
    app.queue("default", concurrency=1)
    results = [swap_wrapper_state.enqueue() for _ in range(3)]
    drain_and_refresh(app, *results)
    assert [result.return_value for result in results] == [None] * 3


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(
    "options",
    [{"CONN_MAX_AGE": None}, {"OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}}],
    ids=["persistent", "pooled"],
)
def test_reused_connection_has_its_initial_session_state(app, options):
    app.queue("default", concurrency=1)
    results = [swap_session.enqueue() for _ in range(3)]
    connection.close()
    app_state.database.settings.update(options)
    try:
        with set_region_on_connect():
            drain_and_refresh(app, *results)
    finally:
        connections.close_all()
        connection.close_pool()
    backend_id = results[0].return_value[0]
    expected = [backend_id, '"$user", public', "UTC", "", "eu", None, None]
    assert [result.return_value for result in results] == [expected] * 3


@task
def swap_search_path():
    previous = [*tasks.query.call("SHOW search_path"), swap_wrapper_state.call()]
    tasks.query.call("SELECT set_config('search_path', 'acme', false)")
    return previous


@pytest.mark.stores("postgres")
def test_drain_in_a_transaction_restores_the_callers_schema(app):
    results = [swap_search_path.enqueue() for _ in range(2)]
    with transaction.atomic():
        drain_and_refresh(app, *results)
        callers_state = swap_search_path.call()
    states = [callers_state, *(result.return_value for result in results)]
    assert states == [['"$user", public', None]] * 3


@pytest.mark.parametrize("options", [{}, {"tx": connection}], ids=["implicit", "explicit"])
def test_sandbox_job_follows_atomic(app, options):
    enqueue = tasks.native_batch.using(**options).enqueue
    with Sandbox(app) as sandbox:
        with transaction.atomic():
            enqueue("committed")
            with transaction.atomic():
                enqueue("savepoint")
                tasks.write.enqueue("savepoint")
                transaction.set_rollback(True)
        with transaction.atomic():
            enqueue("rolled back")
            transaction.set_rollback(True)
        enqueue("autocommit")
        assert sandbox.run() == 2
    assert tasks.list_notes() == ["committed", "autocommit"]
