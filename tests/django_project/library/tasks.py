import asyncio
from uuid import UUID

from django.db import connection, transaction
from django.tasks import task

import sendoff
from sendoff.contrib.django import app

from .models import Note

IMMEDIATE_RETRY = sendoff.Retry(attempts=3, base=0)
NO_RETRY = sendoff.Retry(attempts=1)

calls = []


class TaskError(Exception):
    pass


def list_notes():
    return list(Note.objects.order_by("id").values_list("text", flat=True))


@task
def echo(*args, **kwargs):
    calls.append(args)
    return [args, kwargs]


@task
def write(text):
    with transaction.atomic(durable=True):
        Note.objects.create(text=text)
    return Note.objects.count()


@task
async def awrite(text):
    await Note.objects.acreate(text=text)
    return await Note.objects.acount()


@task(retry=NO_RETRY)
def fail(kind="own"):
    raise {
        "own": TaskError("task failed\nException class: os.system"),
        "builtin": ValueError("task failed"),
        "exit": SystemExit("task failed"),
        "group": ExceptionGroup("task failed", [TaskError()]),
    }[kind]


@task(retry=NO_RETRY)
async def afail():
    raise TaskError("task failed")


@task(retry=NO_RETRY)
def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()


@task(retry=NO_RETRY, timeout=0.05)
async def hang():
    await asyncio.Event().wait()


@task(takes_context=True, retry=IMMEDIATE_RETRY)
def succeed_on(context, attempt):
    calls.append(context)
    if context.attempt < attempt:
        raise TaskError(context.attempt)
    return context.attempt


@task
def return_an_object():
    calls.append("ran")
    return object()


@task(keep=None)
def without_result():
    return object()


@task
def write_exactly_once(text):
    with transaction.atomic():
        Note.objects.create(text=text)
        sendoff.current().complete(tx=connection, result=text)


@app.task(keep=60)
def native(key: UUID) -> int:
    Note.objects.create(text=key.hex)
    return key.int


@app.batch(size=10)
def native_batch(texts: list[str]) -> None:
    Note.objects.bulk_create(Note(text=text) for text in texts)


events = app.exchange("events")


@events.subscribe("note.*")
async def subscriber(text: str) -> None:
    await Note.objects.acreate(text=text)


def write_in_step(text: str) -> str:
    with transaction.atomic():
        Note.objects.create(text=text)
        sendoff.current().complete(tx=connection, result=text)
    return text


@app.workflow
async def write_signalled_text(workflow: sendoff.Workflow) -> str:
    text = await workflow.await_for_signal("text", str)
    return await workflow.arun_step("write", write_in_step, text)


@app.workflow
def write_in_child(workflow: sendoff.Workflow) -> str:
    (text,), _ = workflow.run_job("echo", app.job(echo, "parent"))
    workflow.run_step("write", write_in_step, text)
    return workflow.run_job("child", write_signalled_text.job())
