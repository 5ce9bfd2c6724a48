"""The threads and processes of a timed-out attempt end before its order key is reused."""

import asyncio
import multiprocessing
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import anyio.to_thread
import pytest
from asgiref.sync import sync_to_async
from starlette.concurrency import run_in_threadpool

from sendoff import Retry
from sendoff.worker import async_runner, spawn_tracking
from tests.supervisor.cluster import is_alive
from tests.support.scripts import run_script
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("memory")

OPTIONS = {"timeout": 0.5, "retry": Retry(attempts=1), "on_dead": "continue"}


async def wait_forever():
    await asyncio.Event().wait()


async def call_in_thread(function):
    threading.Thread(target=function).start()
    await wait_forever()


async def call_in_non_daemon_thread(function):
    threading.Thread(target=function, daemon=False).start()
    await wait_forever()


async def call_in_nested_thread(function):
    await call_in_thread(lambda: threading.Thread(target=function).start())


async def call_through_asgiref(function):
    await sync_to_async(function, thread_sensitive=False)()


def assert_timed_out(app):
    [job] = app.jobs(state="dead")
    assert job.failures[0].error.startswith("JobTimeout")


@pytest.mark.parametrize(
    "call",
    [
        call_in_thread,
        call_in_non_daemon_thread,
        call_in_nested_thread,
        call_through_asgiref,
        anyio.to_thread.run_sync,
        run_in_threadpool,
    ],
)
def test_thread_keeps_the_key_of_its_timed_out_attempt(
    app, latch, calls, record_call, caplog, monkeypatch, call
):
    monkeypatch.setattr(async_runner, "CLEANUP_TIMEOUT", 0.1)

    def write():
        latch.hold()
        calls.append("written")

    @app.task(**OPTIONS)
    async def start_write():
        await call(write)

    start_write.using(order_key="key").enqueue()
    record_call.using(order_key="key").enqueue("same key")
    with app.worker():
        wait_until(lambda: calls or "has exceeded its timeout" in caplog.text)
        latch.open()
        wait_until(lambda: len(calls) == 2)
    assert calls == ["written", "same key"]
    assert_timed_out(app)


def test_pools_and_daemon_threads_outlive_the_attempt_that_started_them(app, latch):
    @app.task(**OPTIONS | {"timeout": 2})
    async def start_background_work():
        threading.Thread(target=latch.hold, daemon=True).start()
        thread = threading.Thread(target=latch.hold)
        thread.daemon = True
        thread.start()
        await anyio.to_thread.run_sync(int)
        await asyncio.gather(*(asyncio.wrap_future(pool.submit(int)) for pool in pools))
        await wait_forever()

    start_background_work.enqueue()
    with ThreadPoolExecutor() as threads, ProcessPoolExecutor(1) as processes:
        pools = [threads, processes]
        with app.worker():
            wait_until(lambda: app.jobs(state="dead"))
        assert [pool.submit(int, "7").result() for pool in pools] == [7, 7]
    assert_timed_out(app)


def test_thread_that_never_ends_holds_the_slot_for_a_limited_time(app, latch, caplog, monkeypatch):
    monkeypatch.setattr(spawn_tracking, "THREAD_TIMEOUT", 0.1)

    @app.task(**OPTIONS)
    async def start_thread():
        await call_in_thread(latch.hold)

    start_thread.enqueue()
    app.drain()
    assert_timed_out(app)
    assert "no longer waits for the threads" in caplog.text


def start_process():
    process = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[100])
    process.start()
    return process.pid


def start_subprocess_in_thread():
    def run_subprocess():
        with subprocess.Popen(["sleep", "100"]) as process:
            pids.append(process.pid)

    pids = []
    threading.Thread(target=run_subprocess).start()
    return wait_until(lambda: pids)[0]


@pytest.mark.parametrize("start", [start_process, start_subprocess_in_thread])
def test_process_of_a_timed_out_attempt_is_killed(app, calls, start):
    @app.task(**OPTIONS)
    async def start_and_wait():
        calls.append(start())
        await wait_forever()

    start_and_wait.enqueue()
    app.drain()
    assert_timed_out(app)
    assert not is_alive(calls[0])


def test_anyio_is_tracked_when_a_handler_is_the_first_to_import_it(project):
    source = """
        import sys, time
        import sendoff

        app = sendoff.App()

        @app.task(timeout=2, retry=sendoff.Retry(attempts=1))
        async def write():
            assert "anyio" not in sys.modules
            from anyio.to_thread import run_sync
            await run_sync(lambda: (time.sleep(2.5), print("written")))

        write.enqueue()
        app.drain()
        print(app.jobs()[0].failures[0].error.partition(":")[0])
    """
    assert run_script(project, source).split() == ["written", "JobTimeout"]
