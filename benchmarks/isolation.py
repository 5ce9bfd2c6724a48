"""Runs a function in a fresh process, so that no measurement inherits another's heap or threads."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection

TIMEOUT_SECONDS = 300


class ProcessFailed(Exception):
    """The process returned no result. Any traceback is on stderr."""


def run_in_new_process[Result](function: Callable[[], Result]) -> Result:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(function, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(TIMEOUT_SECONDS):
            raise ProcessFailed(f"no result within {TIMEOUT_SECONDS} s")
        process.join(timeout=5)
        result: Result = receiver.recv()
        return result
    except EOFError:
        raise ProcessFailed(f"the process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        receiver.close()


@contextmanager
def run_in_background_process(function: Callable[[], object]) -> Iterator[None]:
    """Run `function` in a new process during the block, and wait for it on exit."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_in_new_process, function)
        yield
        running.result()


def _send_result(function: Callable[[], object], sender: Connection) -> None:
    sender.send(function())
