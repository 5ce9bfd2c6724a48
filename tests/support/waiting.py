"""Polling helpers that wait for a condition and fail after `timeout` seconds."""

import asyncio
import time


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.01)
    return value


async def await_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        await asyncio.sleep(0.01)


def get_queue_status(app, name="default"):
    return next(queue for queue in app.status() if queue.name == name)
