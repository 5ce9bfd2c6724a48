"""Secrets in step results, child results and signals reach the workflow, and no output."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel, SecretStr

import sendoff
from sendoff.app.client import get_state
from sendoff.monitoring.masking import mask_jobs
from sendoff.monitoring.workflows import mask_status


class Card(BaseModel):
    pin: SecretStr


@dataclass
class Login:
    code: SecretStr


def format_masked_workflow(app, job_id):
    store, [job] = get_state(app).store, app.jobs(job_id)
    return repr((mask_jobs(store, [job]), mask_status(store, job, app.get_workflow(job_id))))


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("value_type", "value"),
    [
        (SecretStr, SecretStr("hidden-value")),
        (Card, Card(pin="hidden-value")),
        (Login, Login(SecretStr("hidden-value"))),
        (list[Card], [Card(pin="hidden-value")]),
        (tuple[int, Card], (1, Card(pin="hidden-value"))),
        (dict[str, Card | None], {"main": Card(pin="hidden-value"), "spare": None}),
    ],
)
def test_a_secret_type_arrives_unchanged_and_is_masked(app, sandbox, calls, value_type, value):
    def load() -> value_type:
        return value

    load_task = app.task(load)

    @app.workflow
    def pay(workflow) -> value_type:
        step_result = workflow.run_step("step", load)
        child_result = workflow.run_job("child", load_task.job())
        calls.extend([step_result, child_result, workflow.wait_for_signal("card", value_type)])
        return value

    handle = pay.enqueue()
    handle.send_signal("card", value)
    handle.send_signal("unconsumed", value)
    sandbox.run()
    assert [*calls, handle.result(0)] == [value] * 4
    assert "hidden-value" not in format_masked_workflow(app, handle.id)


@pytest.mark.stores("memory")
@pytest.mark.parametrize("fails_in_step", [False, True])
def test_errors_and_logs_mask_the_secrets_of_earlier_steps(app, sandbox, caplog, fails_in_step):
    secrets = [f"hidden-{number}" for number in range(4)]
    log_in = app.task(lambda: {"password": secrets[0]}, name="log_in")

    def fail(*values):
        raise sendoff.Permanent(f"rejected {values}")

    @app.workflow(sensitive=["otp"])
    def pay(workflow):
        values = [
            workflow.run_job("child", log_in.job())["password"],
            workflow.run_step("session", lambda: {"token": secrets[1]})["token"],
            workflow.run_step("api_key", lambda: secrets[2]),
            workflow.wait_for_signal("approval")["otp"],
        ]
        workflow.sleep_for("pause", 1)
        return workflow.run_step("fail", fail, *values) if fails_in_step else fail(*values)

    handle = pay.enqueue()
    handle.send_signal("approval", {"otp": secrets[3]})
    sandbox.advance(2)
    output = format_masked_workflow(app, handle.id) + caplog.text
    assert "rejected ('***', '***', '***', '***')" in caplog.text
    assert "hidden-" not in output
