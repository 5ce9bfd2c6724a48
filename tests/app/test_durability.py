"""Producers that kill their own process to simulate a crash."""

import signal

import pytest

from tests.support.scripts import drain_shop, run_script

pytestmark = pytest.mark.stores("sqlite", "postgres")

PRODUCER = """
    import asyncio, os, signal, sqlite3
    from shop import app, record

    def connect():
        url = os.environ["SENDOFF_URL"]
        if url.startswith("sqlite"):
            return sqlite3.connect(url.removeprefix("sqlite:///"))
        import psycopg
        return psycopg.connect(url)

    def kill_self():
        os.kill(os.getpid(), signal.SIGKILL)

    async def enqueue_concurrently():
        await asyncio.gather(*(record.aenqueue("kept") for _ in range(3)))
        kill_self()

    {steps}
    kill_self()
"""


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ("record.enqueue('kept')", 1),
        ("asyncio.run(enqueue_concurrently())", 3),
        ("tx = connect(); record.using(tx=tx).enqueue('kept'); tx.commit()", 1),
        ("record.enqueue('kept'); tx = connect(); record.using(tx=tx).enqueue('uncommitted')", 1),
    ],
    ids=["enqueue", "shared commit", "after commit", "before commit"],
)
def test_killed_producer_leaves_exactly_what_it_committed(shop, steps, kept):
    killed = shop.run_python(shop.write_file("producer.py", PRODUCER.format(steps=steps)))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert drain_shop(shop) == ["kept"] * kept


def test_process_that_exits_with_a_handler_running_releases_its_job(shop, app):
    source = """
        import threading
        from shop import app

        @app.task
        def wait_forever():
            started.set()
            threading.Event().wait()

        started = threading.Event()
        wait_forever.enqueue()
        with app.worker(grace=0):
            started.wait()
    """
    run_script(shop, source)
    assert [(job.state, job.attempts, job.crashes) for job in app.jobs()] == [("ready", 0, 0)]


@pytest.mark.stores("sqlite")
def test_interrupted_drain_releases_its_job(shop, app):
    source = """
        import asyncio, os, signal
        from shop import app

        @app.task
        async def wait_forever():
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        wait_forever.enqueue()
        app.drain()
    """
    interrupted = shop.run_python(shop.write_file("script.py", source))
    assert interrupted.stderr.endswith("KeyboardInterrupt\n")
    assert [(job.state, job.attempts, job.crashes) for job in app.jobs()] == [("ready", 0, 0)]
