"""A forked child opens its own connections and threads, and does not use its parent's."""

import pytest

from tests.support.scripts import drain_shop, run_script

pytestmark = pytest.mark.stores("sqlite", "postgres")


def test_parent_and_children_enqueue_concurrently(shop):
    source = """
        import asyncio, gc, os, sys
        from shop import record

        def produce(label):
            for number in range(10):
                record.enqueue(label)
                asyncio.run(record.aenqueue(label))

        produce("before")
        for child in "abc":
            if not os.fork():
                produce(child)
                gc.collect()
                sys.exit()
        produce("during")
        assert [os.wait()[1] for _ in "abc"] == [0, 0, 0]
        produce("after")
    """
    run_script(shop, source)
    assert drain_shop(shop) == sorted(["before", "a", "b", "c", "during", "after"] * 20)


def test_fork_in_the_middle_of_other_threads_enqueues(shop):
    source = """
        import multiprocessing, threading
        from concurrent.futures import ThreadPoolExecutor
        from shop import record

        def produce():
            count = 0
            while not done.is_set():
                count += bool(record.enqueue("parent"))
            return count

        done = threading.Event()
        with ThreadPoolExecutor() as pool:
            producers = [pool.submit(produce) for _ in range(3)]
            for _ in range(8):
                child = multiprocessing.get_context("fork").Process(
                    target=record.enqueue, args=["child"]
                )
                child.start()
                child.join()
            done.set()
        print(sum(producer.result() for producer in producers))
    """
    from_parent = int(run_script(shop, source))
    assert drain_shop(shop) == ["child"] * 8 + ["parent"] * from_parent


def test_child_that_leaves_a_worker_block_does_not_release_its_parents_jobs(shop):
    source = """
        import os, sys, threading
        from shop import app, record

        @app.task
        def hold():
            started.set()
            released.wait()

        started, released = threading.Event(), threading.Event()
        job = hold.enqueue().id
        with app.worker():
            started.wait()
            if not os.fork():
                record.enqueue("child")
                sys.exit()
            assert os.wait()[1] == 0
            print(app.jobs(job)[0].state)
            released.set()
        print(app.jobs(job))
    """
    assert run_script(shop, source).split() == ["running", "[]"]
    assert drain_shop(shop) == ["child"]


def test_child_of_a_handler_can_enqueue_and_run_a_worker_of_its_own(shop):
    source = """
        import multiprocessing
        from shop import app, record

        def run_child_worker():
            record.using(queue="child").enqueue("run by the child")
            app.drain(queues=["child"])

        @app.task(keep=60)
        def spawn() -> int:
            child = multiprocessing.get_context("fork").Process(target=run_child_worker)
            child.start()
            child.join()
            return child.exitcode

        with app.worker(queues=["default"]):
            print(spawn.enqueue().result(), spawn.enqueue().result())
    """
    assert run_script(shop, source).split() == ["0", "0"]
    assert shop.read_lines("records") == ["run by the child"] * 2


@pytest.mark.stores("memory")
def test_child_does_not_inherit_jobs_that_are_in_memory(shop):
    source = """
        import os
        from shop import app, record

        record.enqueue("parent")
        if os.fork():
            os.wait()
        else:
            record.enqueue("child")
        app.drain()
    """
    run_script(shop, source)
    assert shop.read_lines("records") == ["child", "parent"]
