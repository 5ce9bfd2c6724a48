"""No feature copies a sensitive value to a page, a command's text, a log or the history."""

from datetime import timedelta

import pytest
from pydantic import SecretStr

import sendoff
from sendoff.cli.main import main
from sendoff.dashboard.pages import PAGES
from tests.history.rows import list_recorded_ids, read_history_text

SECRET = "4242424242424242"


def run_workload(app):
    """Leave a job of each kind in each state. Returns the highest job id."""
    payments = app.exchange("payments")

    @app.task(sensitive=["card"], retry=sendoff.Retry(attempts=1), keep=3600)
    def charge(outcome: str, card: str) -> str:
        if outcome == "fail":
            raise ValueError(f"{card} was declined")
        return f"charged {card}"

    @charge.on_failure
    def report(failed: sendoff.FailedJob) -> None:
        assert failed.arguments["card"] == SECRET

    @app.on_failure(retry=sendoff.Retry(attempts=1))
    def fail_to_report(failed: sendoff.FailedJob) -> None:
        raise ValueError(failed.arguments)

    @payments.subscribe("#", sensitive=["card"], retry=sendoff.Retry(attempts=1))
    def record_payment(event: dict[str, str]) -> None:
        raise ValueError(event)

    def echo(text: str) -> str:
        return text

    def decline(text: str) -> None:
        raise ValueError(text)

    @app.workflow(retry=sendoff.Retry(attempts=1))
    def pay(workflow: sendoff.Workflow, outcome: str, pin: SecretStr) -> str:
        number = workflow.run_step("echo", echo, pin.get_secret_value())
        workflow.add_compensation("refund", charge.using(delay=60).job("refund", number))
        if outcome == "decline":
            workflow.run_step("decline", decline, number)
        child = charge.using(delay=60 if outcome == "wait" else None).job(outcome, number)
        return workflow.run_job("charge", child)

    app.upsert_schedule("renewal", timedelta(hours=1), charge.job("succeed", SECRET))
    payments.publish("paid", {"card": SECRET})
    for outcome in ("succeed", "fail"):
        charge.using(order_key=outcome, headers={"token": SECRET}).enqueue(outcome, SECRET)
    outcomes = ("succeed", "fail", "decline", "wait", "wait")
    *_, cancelled = [pay.enqueue(outcome, SecretStr(SECRET)) for outcome in outcomes]
    app.drain()
    assert cancelled.cancel()
    app.drain()
    return charge.using(order_key="fail").enqueue("blocked", SECRET).id


@pytest.mark.stores("sqlite", "postgres")
def test_secret_appears_in_no_output(app, url, client, caplog, capsys):
    last_id = run_workload(app)
    paths = [*PAGES, "jobs?text=charge", "queue?name=default", "trace?key=paid"]
    paths += [f"job?id={job_id}" for job_id in range(1, last_id + 1)]
    outputs = {path: client.get(path).text for path in paths}
    commands = [["jobs"], ["search"], ["search", "--json"], ["schedules"]]
    commands += [[name, str(job.id)] for job in app.jobs() for name in ("jobs", "why")]
    for command in commands:
        main([*command, "--url", url])
        outputs[" ".join(command)] = capsys.readouterr().out
    outputs |= {"log": caplog.text, "history": read_history_text(app)}
    outputs["stored errors"] = repr([job.failures for job in app.jobs()])

    assert [name for name, text in outputs.items() if SECRET in text] == []
    assert all("***" in outputs[name] for name in ("log", "history", "jobs", "search", "dead"))
    recorded_ids = list_recorded_ids(app)
    assert len(recorded_ids) == len(set(recorded_ids))
    cancelled_tasks = {job.task.rpartition(".")[2] for job in app.search_jobs(state="cancelled")}
    assert cancelled_tasks == {"pay", "charge"}
