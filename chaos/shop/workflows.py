"""A workflow that uses every kind of step, and the producer that starts, signals and cancels it."""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from random import Random

import sendoff
from chaos.shop.database import UNAVAILABLE_ERRORS
from chaos.shop.tasks import RETRY_POLICY, app, database, record

START_INTERVAL = 0.15
LABEL_COUNT = 5
# A workflow whose producer was killed continues without its signal.
SIGNAL_TIMEOUT = 1


def commit_effect(name: str, effect: str, token: str, result: int = 0) -> int:
    """Insert one row, in the commit that ends the running step or job."""
    time.sleep(0.005)
    with database.transaction() as connection:
        database.insert(connection, "workflow_effects", f"{name} {effect} {token} {result}")
        sendoff.current().complete(tx=connection, result=result)
    return result


effect_task = app.task(commit_effect, queue="workflows", retry=RETRY_POLICY)


@app.workflow(queue="workflows", retry=RETRY_POLICY)
def fulfil(workflow: sendoff.Workflow, name: str, ending: str) -> None:
    def run_step[T](step: str, function: Callable[[], T]) -> T:
        calls = []
        result = workflow.run_step(step, lambda: calls.append(step) or function())
        if calls:
            record("workflow_step", name=name, step=step)
        return result

    # Every effect has this token, which would differ if the step were to finish twice.
    token = run_step("draw", lambda: secrets.token_hex(4))
    workflow.add_compensation("release", effect_task.job(name, "release", token))
    run_step("charge", lambda: commit_effect(name, "charge", token))
    workflow.add_compensation("refund", effect_task.job(name, "refund", token))
    with suppress(sendoff.SignalTimeout):
        workflow.wait_for_signal("approval", timeout=SIGNAL_TIMEOUT)
    jobs = (effect_task.job(name, f"label{n}", token, 2**n) for n in range(LABEL_COUNT))
    total = sum(workflow.run_jobs("labels", jobs))
    run_step("fan-in", lambda: commit_effect(name, "fan-in", token, total))
    workflow.sleep_for("pickup", 0.05)
    workflow.run_job("ship", effect_task.job(name, "ship", token))
    if ending == "dead":
        raise sendoff.Permanent("this workflow always fails")


def start_workflow(name: str, rng: Random) -> None:
    ending = rng.choice(["done", "done", "dead", "cancelled"])
    with database.transaction() as connection:
        handle = fulfil.using(tx=connection).enqueue(name, ending)
        database.insert(connection, "workflow_starts", f"{name} {handle.id} {ending}")
    time.sleep(rng.uniform(0, START_INTERVAL))
    with database.transaction() as connection:
        handle.send_signal("approval", tx=connection)
    if ending == "cancelled":
        time.sleep(rng.uniform(0, START_INTERVAL))
        handle.cancel(interrupt=True)


def start_workflows(producer: int, seed: int) -> None:
    """Start workflows until the process exits. The checker reads them from `workflow_starts`."""
    rng = Random(f"{seed}:workflows:{producer}")
    for index in count():
        time.sleep(rng.uniform(0, START_INTERVAL))
        with suppress(*UNAVAILABLE_ERRORS, sendoff.StoreError, sendoff.WorkflowNotFound):
            start_workflow(f"w{producer}.{os.getpid()}.{index}", rng)
