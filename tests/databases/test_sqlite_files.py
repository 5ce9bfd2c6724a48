"""A SQLite file that is created, restored or deleted under running processes."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import sendoff
from tests.supervisor.cluster import is_frozen, list_started_pids
from tests.support.waiting import wait_until
from tests.transactions.drivers import get_connect_target

pytestmark = pytest.mark.stores("sqlite")

SHOP = """
    import pathlib, time
    import sendoff

    app = sendoff.App()

    @app.task(name="note")
    def record_call(value: int | str):
        with open("calls", "a") as calls:
            print(value, file=calls)
        while value == "held" and not pathlib.Path("release").exists():
            time.sleep(0.01)
"""


@pytest.fixture
def path(url):
    return Path(get_connect_target(url))


def create_backup(path):
    with closing(sqlite3.connect(path, timeout=30)) as connection:
        connection.execute("VACUUM INTO ?", [str(backup := path.with_name("backup.db"))])
    return backup


def delete_wal(path):
    for suffix in ("-wal", "-shm"):
        Path(f"{path}{suffix}").unlink()


@contextmanager
def pause_worker(worker):
    """Stops the worker's processes, so that they do not see a half-finished restore."""
    process_ids = [worker.pid, *list_started_pids(worker)]
    for process_id in process_ids:
        os.kill(process_id, signal.SIGSTOP)
    try:
        wait_until(lambda: all(map(is_frozen, process_ids)))
        yield
    finally:
        for process_id in process_ids:
            os.kill(process_id, signal.SIGCONT)


def list_payloads(url):
    with closing(sendoff.App(url)) as app:
        return [job.payload for job in app.jobs()]


@pytest.mark.parametrize("is_directory_old", [False, True])
def test_producer_writes_to_the_restored_file(app, url, record_call, path, is_directory_old):
    record_call.enqueue(1)
    backup = create_backup(path)
    if is_directory_old:
        # The next enqueue then caches its file check by the directory's mtime.
        os.utime(path.parent, (0, 0))
    record_call.enqueue(2)
    delete_wal(path)
    backup.replace(path)
    record_call.enqueue(3)
    assert [job.payload for job in app.jobs()] == ['{"value":1}', '{"value":3}']
    assert list_payloads(url) == ['{"value":1}', '{"value":3}']


@pytest.mark.parametrize("is_closed", [False, True])
def test_producer_fails_until_a_deleted_store_exists_again(app, url, record_call, path, is_closed):
    record_call.enqueue(1)
    delete_wal(path)
    path.unlink()
    if is_closed:
        app.close()
    with pytest.raises(sendoff.SchemaError, match="has been removed"):
        record_call.enqueue(2)
    assert not path.exists()
    assert list_payloads(url) == []
    record_call.enqueue(3)
    assert list_payloads(url) == ['{"value":3}']


def test_replacement_without_a_store_is_refused(record_call, path):
    record_call.enqueue(1)
    delete_wal(path)
    path.unlink()
    path.touch()
    with pytest.raises(sendoff.SchemaError, match="holds no Sendoff store"):
        record_call.enqueue(2)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_stale_log_never_reaches_the_restored_file(app, url, record_call, path, is_in_place):
    record_call.enqueue(1)
    backup = create_backup(path)
    record_call.enqueue(2)
    if is_in_place:
        delete_wal(path)
        shutil.copyfile(backup, path)
    else:
        backup.replace(path)
    with pytest.raises(sendoff.SchemaError, match=r"-wal .* nothing was stored"):
        record_call.enqueue(3)
    app.close()
    if not is_in_place:
        delete_wal(path)
    assert list_payloads(url) == ['{"value":1}']


def test_worker_reruns_the_job_that_it_held_in_the_backup(project, app, url, record_call, path):
    project.use_store(url)
    project.write_file("shop.py", SHOP)
    record_call.enqueue("held")
    worker = project.start_sendoff("worker", "shop:app")
    wait_until(lambda: project.read_lines("calls"))
    backup = create_backup(path)
    project.write_file("release", "")
    wait_until(lambda: not app.jobs())
    with pause_worker(worker):
        delete_wal(path)
        backup.replace(path)
    record_call.enqueue("new")
    wait_until(lambda: sorted(project.read_lines("calls")) == ["held", "held", "new"])


def test_worker_warns_only_when_it_creates_the_store(project, store):
    project.use_store("sqlite:///shop.db")
    project.write_file("shop.py", SHOP)
    first, second = (project.run_sendoff("worker", "shop:app", "--drain").stderr for _ in range(2))
    assert f"WARNING sendoff: Created a new, empty store at {project.directory}/shop.db" in first
    assert "WARNING" not in second
