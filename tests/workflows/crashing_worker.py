"""A program that runs one workflow, and kills its worker before and after every checkpoint.

Each worker is a forked process. It is killed at the first boundary that no earlier one has reached.
The program prints what happened, as JSON.
"""

import json
import os
import signal
import sys
from pathlib import Path

import sendoff
from sendoff.app.client import get_state
from sendoff.app.workflows import children
from sendoff.core.claim import Deregistration
from tests.workflows.helpers import open_transaction

URL, KIND, ENDING = sys.argv[1:]
LOG = Path("events.log")
children.MAX_CHUNK_SIZE = 2
app = sendoff.App(URL)


def record_event(event):
    with LOG.open("a") as file:
        print(event, file=file)


def kill_once(boundary):
    if f"kill {boundary}\n" not in LOG.read_text():
        record_event(f"kill {boundary}")
        os.kill(os.getpid(), signal.SIGKILL)


def add_kills(store, method_name, list_checkpoints):
    method = getattr(store, method_name)

    def call_between_kills(*arguments):
        names = [
            f"{item.key!r} {item.state} {item.attempts} {item.result if not item.key else ''}"
            for item in list_checkpoints(*arguments)
        ]
        suffix = getattr(arguments[0], "first_index", "")
        for name in names:
            kill_once(f"before {name}{suffix}")
        result = method(*arguments)
        for name in names:
            kill_once(f"after {name}{suffix}")
        return result

    setattr(store, method_name, call_between_kills)


def apply_effect(name, result=None):
    with open_transaction(URL) as connection:
        connection.execute(f"INSERT INTO effects VALUES ('{name}')")
        sendoff.current().complete(tx=connection, result=result)
        if name == "charge":
            kill_once("before the commit of charge")
    if name == "charge":
        kill_once("after the commit of charge")


def reserve() -> int:
    record_event(f"reserve {sendoff.current().attempt}")
    if sendoff.current().attempt == 1:
        raise sendoff.RetryIn(0)
    return 5


def charge() -> int:
    return apply_effect("charge", 100)


@app.task(name="apply", queue="children")
def apply(name: str, number: int = 0) -> int:
    return apply_effect(name, number)


def finish(total):
    if ENDING == "dead":
        raise sendoff.Permanent(str(total))
    return total


def run_sync(workflow):
    total = workflow.run_step("reserve", reserve)
    workflow.add_compensation("release", apply.job("release"))
    total += workflow.run_step("charge", charge)
    workflow.add_compensation("refund", apply.job("refund"))
    total += workflow.wait_for_signal("approval", int)
    try:
        workflow.wait_for_signal("veto", timeout=0.001)
    except sendoff.SignalTimeout:
        workflow.sleep_for("pickup", 0.001)
    total += sum(workflow.run_jobs("labels", (apply.job(f"label {n}", n) for n in range(3))))
    return finish(workflow.run_job("ship", apply.job("ship", total)))


async def run_async(workflow):
    total = await workflow.arun_step("reserve", reserve)
    await workflow.aadd_compensation("release", apply.job("release"))
    total += await workflow.arun_step("charge", charge)
    await workflow.aadd_compensation("refund", apply.job("refund"))
    total += await workflow.await_for_signal("approval", int)
    try:
        await workflow.await_for_signal("veto", timeout=0.001)
    except sendoff.SignalTimeout:
        await workflow.asleep_for("pickup", 0.001)
    labels = await workflow.arun_jobs("labels", (apply.job(f"label {n}", n) for n in range(3)))
    return finish(await workflow.arun_job("ship", apply.job("ship", total + sum(labels))))


def run_worker(queue):
    store = get_state(app).store.workflows
    add_kills(store, "write_checkpoints", lambda _starts, checkpoints: checkpoints)
    add_kills(store, "insert_children", lambda request, _batches: [request.checkpoint])
    app.drain(queues=[queue])


def main():
    LOG.touch()
    handle = app.workflow(run_sync if KIND == "sync" else run_async, name="fulfil").enqueue()
    with open_transaction(URL) as connection:
        connection.execute("CREATE TABLE effects (name text)")
    store, has_signalled, queue = get_state(app).store, False, "default"
    while any(job.state not in ("dead", "done") for job in app.jobs()):
        # SQLite's connections must not cross a fork.
        app.close()
        if not (process_id := os.fork()):
            run_worker(queue)
            os._exit(0)
        os.waitpid(process_id, 0)
        # As a supervisor does, instead of waiting for the lease to expire.
        for worker in store.list_workers():
            store.deregister_worker(Deregistration(worker.id, crashed=True))
        awaited_steps = app.get_workflow(handle.id).awaited_steps
        # The children have their own worker, so that the kills do not make them dead.
        is_ready = app.jobs(handle.id)[0].state == "ready"
        queue = "children" if app.jobs(queue="children") and not is_ready else "default"
        if not has_signalled and [step.name for step in awaited_steps] == ["approval"]:
            handle.send_signal("approval", 1000)
            has_signalled = True
    with open_transaction(URL) as connection:
        effects = [name for (name,) in connection.execute("SELECT name FROM effects")]
    (job,) = app.jobs(handle.id)
    outcome = job.result or job.failures[-1].error.splitlines()[0]
    print(json.dumps([outcome, effects, LOG.read_text().splitlines()]))


main()
