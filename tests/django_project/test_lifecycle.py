"""Progress, interruption, failure callbacks and the thread limit, for Django's tasks."""

import asyncio
from contextlib import suppress
from itertools import accumulate

import pytest
from django.db import transaction
from django.tasks import task

import sendoff
from tests.django_project.library import tasks
from tests.django_project.library.models import Note
from tests.support.waiting import await_until, wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")


@task(retry=tasks.NO_RETRY)
def ship(order_id, reason="none"):
    raise tasks.TaskError(reason)


@ship.on_failure
def refund(failed):
    Note.objects.create(text=f"{failed.reason} {failed.arguments}")


@task
async def export_rows():
    sendoff.current().set_progress(1, total=2)
    await asyncio.Event().wait()


@task
async def count_running():
    tasks.calls.append(1)
    await await_until(lambda: "finish" in tasks.calls)
    tasks.calls.append(-1)


def test_callback_runs_on_the_connection_of_the_test(app):
    with transaction.atomic():
        ship.enqueue(7, reason="no stock")
        app.drain()
    assert tasks.list_notes() == ["error {'order_id': 7, 'reason': 'no stock'}"]


def test_interruption_follows_the_transaction(app):
    job_id = int(export_rows.enqueue().id)
    with app.worker(grace=0):
        assert wait_until(lambda: app.get_progress(job_id)) == sendoff.Progress(1, 2)
        with suppress(tasks.TaskError), transaction.atomic():
            assert app.cancel(job_id, interrupt=True) == 1
            raise tasks.TaskError
        assert not app.jobs(job_id)[0].is_cancelled
        with transaction.atomic():
            assert app.cancel(job_id, interrupt=True) == 1
        wait_until(lambda: not app.jobs())


def test_async_tasks_count_towards_max_concurrency(app):
    for _ in range(5):
        count_running.enqueue()
    with app.worker(max_concurrency=2):
        wait_until(lambda: len(tasks.calls) >= 2)
        tasks.calls.append("finish")
        wait_until(lambda: len(app.jobs(state="done")) == 5)
    tasks.calls.remove("finish")
    assert max(accumulate(tasks.calls)) == 2
