"""Forks that skip Python's hooks, and gevent, after the store has been used."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest

from harness.ports import LOOPBACK, find_free_port
from tests.attachments.conftest import location, s3_port  # noqa: F401
from tests.support.scripts import run_script
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")

SHOP = """
    import asyncio, ctypes, sys
    import sendoff

    app = sendoff.App()
    app.queue("default", capacity=1000)
    fork_without_hooks = ctypes.PyDLL(None).fork

    @app.task(name="note")
    def record_call(value: str): ...

    def handle_request(environ, start_response):
        value = environ["PATH_INFO"][1:]
        body = str(record_call.enqueue(value).id if value else 0).encode()
        start_response("200 OK", [("Content-Length", str(len(body)))])
        return [body]

    async def start_commit_thread():
        await asyncio.gather(*(record_call.aenqueue("import") for _ in range(3)))

    if "gunicorn" in sys.modules:
        record_call.enqueue("import")
    else:
        asyncio.run(start_commit_thread())
    app.status()
"""
SERVERS = {
    "uwsgi": [
        *("-c", "import pyuwsgi; pyuwsgi.run()", "--master", "--processes=3", "--threads=4"),
        *("--module=shop:handle_request", "--http-socket"),
    ],
    "gunicorn-gevent": [
        *("-m", "gunicorn", "shop:handle_request", "--no-control-socket", "--worker-class=gevent"),
        *("--preload", "--bind"),
    ],
}


@pytest.fixture
def shop(project, url):
    project.use_store(url)
    project.write_file("shop.py", SHOP)
    return project


def get_job_ids(app):
    return {json.loads(job.payload)["value"]: job.id for job in app.jobs(limit=1000)}


@pytest.mark.parametrize("server", SERVERS)
def test_each_request_gets_the_id_of_its_own_job(shop, app, server):
    def send_request(value):
        with closing(HTTPConnection(LOOPBACK, port, timeout=30)) as connection:
            connection.request("GET", f"/{value}")
            return int(connection.getresponse().read())

    def is_ready():
        with suppress(ConnectionError):
            return send_request("") == 0

    port = find_free_port()
    shop.start_python(*SERVERS[server], f"{LOOPBACK}:{port}")
    wait_until(is_ready, timeout=60)
    values = [str(index) for index in range(60)]
    with ThreadPoolExecutor(20) as executor:
        returned_ids = list(executor.map(send_request, values))
    assert returned_ids == [*map(get_job_ids(app).get, values)]


def test_child_outlives_its_parents_connections_and_leaves_them_usable(shop, app):
    source = """
        import os, signal
        from shop import *

        if not fork_without_hooks():
            sys.exit()
        assert os.wait()[1] == 0
        record_call.enqueue("parent")

        if child := fork_without_hooks():
            os.waitpid(child, os.WUNTRACED)
            # As the last lock holder, this would delete the log that the child writes to.
            app.close()
            os.kill(child, signal.SIGCONT)
            sys.exit(os.wait()[1] != 0)
        signal.alarm(60)
        asyncio.run(start_commit_thread())
        os.kill(os.getpid(), signal.SIGSTOP)
        record_call.enqueue("child")
        os._exit(0)
    """
    run_script(shop, source)
    assert sorted(get_job_ids(app)) == ["child", "import", "parent"]


@pytest.mark.stores("sqlite")
def test_child_forked_during_another_threads_statement_fails_clearly(shop, app):
    source = """
        import os, threading, time
        from shop import *

        started, released = threading.Barrier(2), threading.Event()
        write = app._producer.store._writer.write
        threading.Thread(target=write, args=[lambda _: (started.wait(), released.wait())]).start()
        started.wait()
        while not released._cond._waiters:
            time.sleep(0.01)
        if not fork_without_hooks():
            try:
                record_call.enqueue("child")
            except sendoff.StoreError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        released.set()
        record_call.enqueue("parent")
    """
    assert "--lazy-apps" in run_script(shop, source)
    assert sorted(get_job_ids(app)) == ["import", "parent"]


@pytest.mark.stores("postgres")
def test_greenlets_enqueue_after_a_late_monkey_patch(shop, app):
    source = """
        from shop import record_call
        from gevent import joinall, monkey, spawn

        monkey.patch_all()
        joinall([spawn(record_call.enqueue, str(index)) for index in range(20)], raise_error=True)
    """
    shop.write_file("shop.py", SHOP.replace('"gunicorn" in sys.modules', "True"))
    run_script(shop, source)
    assert len(get_job_ids(app)) == 21


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("file_backend", ["s3"])
def test_child_uploads_attachments(location, file_backend, shop, app):  # noqa: F811
    source = f"""
        import os, signal
        from shop import *

        task = sendoff.App(files={location!r}).task(lambda value: None, name="note")
        task.using(attachments={{"a": b"content"}}).enqueue("parent")
        if fork_without_hooks():
            sys.exit(os.wait()[1] != 0)
        signal.alarm(60)
        task.using(attachments={{"a": b"content"}}).enqueue("child")
        os._exit(0)
    """
    run_script(shop, source)
    assert sorted(get_job_ids(app)) == ["child", "import", "parent"]


@pytest.mark.stores("sqlite")
def test_child_drains_after_its_parent_has(shop):
    source = """
        import os, signal, threading
        from shop import *

        @app.task(keep=60)
        async def get_process_id() -> int:
            return await asyncio.to_thread(os.getpid)

        def run_job():
            handle = get_process_id.enqueue()
            app.drain()
            assert handle.result() == os.getpid()

        run_job()
        # Without its hooks, CPython can deadlock in a child if another thread awaited the GIL.
        for thread in threading.enumerate():
            if thread is not threading.main_thread():
                thread.join(1)
        if fork_without_hooks():
            sys.exit(os.wait()[1] != 0)
        signal.alarm(60)
        run_job()
        os._exit(0)
    """
    run_script(shop, source)
