"""`sendoff signal`, and what `jobs`, `why` and `retry` say about workflows."""

import pytest

import sendoff

pytestmark = pytest.mark.stores("sqlite", "postgres")


def test_an_operator_inspects_signals_and_restarts_a_workflow(shop, run_cli, confirm):
    @shop.workflow(name="fulfil")
    def fulfil(workflow):
        workflow.run_step("log in", lambda: {"user": "ada", "token": "hunter2"})
        workflow.add_compensation("undo", confirm.job(1))
        if not workflow.wait_for_signal("approval", bool):
            raise sendoff.Permanent("declined")
        workflow.run_jobs("mails", [confirm.job(2), confirm.using(delay=3600).job(3)])

    job_id, plain_id = fulfil.enqueue().id, confirm.using(delay=3600).enqueue(0).id
    assert run_cli(f"signal {job_id} approval 7").text.startswith('Sent signal "approval"')
    shop.drain()
    assert "suspended" in run_cli("jobs --task fulfil").text
    assert (
        'waits for signal "approval", with no timeout, and has rejected one (Expected `bool`'
        in run_cli(f"why {job_id}").text
    )
    details = run_cli(f"jobs {job_id}").text
    assert '"user":"ada"' in details and "hunter2" not in details
    assert "must be JSON" in run_cli(f"signal {job_id} approval yes").error_line
    assert "only a workflow" in run_cli(f"signal {plain_id} approval").error_line
    assert "is not a pending" in run_cli("signal 999 approval").error_line

    run_cli(f"signal {job_id} approval false")
    shop.drain()
    assert f"`sendoff retry {job_id} --restart`" in run_cli(f"why {job_id}").text
    assert "cannot resume" in run_cli(f"retry {job_id}").error_line
    assert run_cli(f"retry {job_id} --restart --json").json == {"retried": 1}
    run_cli(f"signal {job_id} approval true")
    shop.drain()
    assert 'waits for 1 of 2 child jobs of step "mails"' in run_cli(f"why {job_id}").text
    steps = run_cli(f"jobs {job_id} --json").json["jobs"][0]["workflow"]["steps"]
    assert [step["state"] for step in steps] == ["done", "registered", "done", "pending"]
    assert steps[2]["result"] is True


def test_a_blocked_workflow_is_explained(shop, run_cli):
    @shop.task(name="fail")
    def fail():
        raise sendoff.Permanent("down")

    @shop.workflow(name="fan_out")
    def fan_out(workflow):
        workflow.run_jobs("all", [fail.using(order_key="trip").job()] * 2)

    job_id = fan_out.enqueue().id
    shop.drain()
    assert "retry or purge that child" in run_cli(f"why {job_id}").text
    assert "due_at" not in run_cli(f"jobs {job_id}").text


def test_doctor_reports_an_undecodable_step_result(shop, run_cli):
    signal_types = [str]

    @shop.workflow(name="typed")
    def typed(workflow):
        workflow.wait_for_signal("first", signal_types[-1])
        workflow.wait_for_signal("second")

    handle = typed.enqueue()
    handle.send_signal("first", "seven")
    shop.drain()
    signal_types.append(int)
    handle.send_signal("second")
    shop.drain()
    assert "cannot decode the arguments or step results of 1 job" in run_cli("doctor").out
