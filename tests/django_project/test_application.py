"""Lifespans, async hooks, context variables, aliases and dedicated processes in Django."""

import pytest

TASKS = """
import os
from contextvars import ContextVar

from django.db import connection
from django.tasks import task

import sendoff
from sendoff.contrib.django import app

request_id, hook_value = ContextVar("request_id"), ContextVar("hook_value")
app.propagate_context(request_id)


@app.worker_lifespan
def read_database():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 7")
        yield {"number": cursor.fetchone()[0]}
    connection.close()


@app.around_job
async def set_hook_value(job):
    hook_value.set("hooked")
    yield


def report(label):
    values = [label, request_id.get(), hook_value.get(), sendoff.current().resources["number"]]
    print(" ".join(map(str, values)) + "\\n", end="")


@task(aliases=["old.render"], dedicated_process=True)
def render():
    report("sync")


@task
async def notify():
    report("async")


def enqueue_jobs():
    request_id.set("request-1")
    app.enqueue_by_name("old.render")
    notify.enqueue()
    request_id.set("request-2")
"""


@pytest.mark.stores("sqlite")
def test_declarations_apply_to_django_tasks_in_a_worker_and_in_a_transaction(manage, project):
    project.write_file("site/library/tasks.py", TASKS)
    manage("migrate", "--run-syncdb")
    script = """
from django.db import transaction
from library.tasks import app, enqueue_jobs
with transaction.atomic():
    enqueue_jobs()
    app.drain()
enqueue_jobs()
"""
    for arguments in (["shell", "-v", "0", "-c", script], ["sendoff", "worker", "--drain"]):
        lines = manage(*arguments).splitlines()
        assert {"sync request-1 hooked 7", "async request-1 hooked 7"} <= set(lines), lines
