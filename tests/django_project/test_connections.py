"""Jobs follow Django's transactions, and workers manage its connections."""

import threading
from contextlib import closing, suppress
from uuid import UUID

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import IntegrityError, connection, connections, transaction
from django.db.backends.signals import connection_created
from django.db.transaction import TransactionManagementError

import sendoff
from sendoff.contrib.django.project import app_state
from tests.django_project.library import tasks
from tests.django_project.library.models import Note
from tests.django_project.test_backend import drain_and_refresh
from tests.support.waiting import get_queue_status, wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")

WRITERS = (tasks.write, tasks.awrite)


@pytest.fixture
def plain_app(url):
    """An ordinary App on the same database, with connections of its own."""
    with closing(sendoff.App(url)) as plain_app:
        yield plain_app


def test_jobs_commit_and_roll_back_with_atomic(app, plain_app):
    def enqueue_all(number):
        tasks.write.enqueue(f"sync {number}")
        async_to_sync(tasks.awrite.aenqueue)(f"async {number}")
        tasks.native.enqueue(UUID(int=number))
        async_to_sync(tasks.native_batch.aenqueue)(f"batch {number}")
        app.enqueue_many([tasks.native_batch.job(f"many {number}")])
        tasks.events.publish("note.new", f"message {number}")

    with suppress(tasks.TaskError), transaction.atomic():
        enqueue_all(1)
        raise tasks.TaskError
    with transaction.atomic():
        enqueue_all(2)
        with transaction.atomic():
            enqueue_all(3)
            transaction.set_rollback(True)
        assert (len(app.jobs()), plain_app.jobs()) == (6, [])
    app.drain()
    assert [note[-1] for note in tasks.list_notes()] == ["2"] * 6


def test_result_can_be_read_inside_its_own_transaction(app):
    with transaction.atomic():
        result = tasks.echo.enqueue()
        assert tasks.echo.get_result(result.id) == result


def test_full_queue_leaves_the_transaction_usable(app, plain_app):
    app.queue("default", capacity=1, overflow="reject")
    with transaction.atomic():
        tasks.echo.enqueue()
        transaction.set_rollback(True)
    with transaction.atomic():
        tasks.echo.enqueue()
        with pytest.raises(sendoff.QueueFull):
            tasks.echo.enqueue()
        Note.objects.create(text="kept")
    assert (tasks.list_notes(), get_queue_status(plain_app).capacity) == (["kept"], 1)


def test_blocked_enqueue_outside_a_transaction_waits_for_capacity(app):
    app.queue("default", capacity=1)
    with app.worker():
        for number in range(4):
            tasks.echo.using(block_for=60).enqueue(number)
        wait_until(lambda: len(tasks.calls) == 4)


def test_broken_transaction_rejects_an_enqueue(app):
    with transaction.atomic():
        with pytest.raises(IntegrityError):
            Note.objects.create(text=None)
        with pytest.raises(TransactionManagementError):
            tasks.echo.enqueue()


def test_ordinary_app_takes_a_django_connection_as_tx(app, plain_app):
    @plain_app.task
    def plain_task(number: int) -> None: ...

    for should_commit in False, True:
        with transaction.atomic():
            plain_task.using(tx=connection).enqueue(1)
            plain_task.using(tx=connections["default"], order_key="key").enqueue(2)
            async_to_sync(plain_task.using(tx=connection).aenqueue)(3)
            transaction.set_rollback(not should_commit)
        assert len(plain_app.jobs()) == 3 * should_commit


def test_django_connection_to_another_database_is_refused(app, tmp_path):
    other = sendoff.App(f"sqlite:///{tmp_path}/other.db")
    with closing(other), pytest.raises(sendoff.TransactionError, match="another database"):
        other.task(tasks.list_notes).using(tx=connection).enqueue()


def test_complete_finishes_the_job_with_the_handlers_rows(app):
    result = drain_and_refresh(app, tasks.write_exactly_once.enqueue("once"))
    assert (result.return_value, tasks.list_notes()) == ("once", ["once"])


def test_each_job_closes_the_connection_that_it_opened(app):
    opened = []

    def record_connection(connection, **_):
        opened.append((connection, threading.current_thread()))

    app.queue("default", concurrency=1)
    results = [task.enqueue(task.name + suffix) for suffix in "12" for task in WRITERS]
    connection_created.connect(record_connection)
    try:
        drain_and_refresh(app, *results)
    finally:
        connection_created.disconnect(record_connection)
    assert [wrapper.connection for wrapper, _ in opened] == [None] * 4
    assert threading.current_thread() not in [thread for _, thread in opened]


@pytest.mark.stores("sqlite")
def test_worker_finds_a_file_that_is_named_by_a_uri(app):
    connection.close()
    app_state.database.settings["NAME"] = f"file:{connection.settings_dict['NAME']}?mode=rw"
    assert drain_and_refresh(app, tasks.write.enqueue("one")).return_value == 1


@pytest.mark.stores("postgres")
def test_jobs_return_their_connections_to_djangos_pool(app):
    connection.close()
    app_state.database.settings["OPTIONS"]["pool"] = {"min_size": 1, "max_size": 2}
    try:
        results = [task.enqueue(task.name + suffix) for suffix in "123" for task in WRITERS]
        drain_and_refresh(app, *results)
        assert [result.attempts for result in results if result.status == "SUCCESSFUL"] == [1] * 6
    finally:
        connection.close()
        connection.close_pool()


def test_enqueue_works_before_the_first_migrate(app):
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("DROP SCHEMA sendoff CASCADE")
        for table in connection.introspection.get_table_list(cursor):
            cursor.execute(f"DROP {'VIEW' if table.type == 'v' else 'TABLE'} {table.name}")
    app._state.reset_connections()
    with transaction.atomic():
        result = tasks.echo.enqueue()
    assert drain_and_refresh(app, result).status == "SUCCESSFUL"


def test_flush_outside_tests_keeps_the_jobs(app):
    tasks.echo.enqueue()
    call_command("flush", interactive=False)
    assert len(app.jobs()) == 1


@pytest.mark.stores("postgres")
def test_persistent_connection_is_reused_and_replaced_once_it_breaks(app):
    def get_backend_pid():
        result = tasks.query.enqueue("SELECT pg_backend_pid()")
        wait_until(lambda: result.refresh() or result.is_finished)
        return result.return_value[0]

    app_state.database.settings.update(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=True)
    app.queue("default", concurrency=1)
    with app.worker():
        first = get_backend_pid()
        assert get_backend_pid() == first
        tasks.query.call(f"SELECT pg_terminate_backend({first}, 30000)")
        assert get_backend_pid() != first


@pytest.mark.stores("postgres")
def test_worker_connects_with_the_projects_options_and_role(app):
    role = f"role {connection.settings_dict['NAME']}"
    with connection.cursor() as cursor:
        cursor.execute(f'CREATE ROLE "{role}"')
    options = {"assume_role": role, "application_name": "a&b c", "server_side_binding": True}
    app_state.database.settings.update(OPTIONS=options, PASSWORD="p@ss/word?#%")
    with closing(app._state.get_worker_store()) as store:
        sql = b"SELECT current_user || '/' || current_setting('application_name')"
        assert store.connections.execute(sql, None, 30).decode() == f"{role}/a&b c"
        assert "ss/word" not in store.display_name + repr(app)
