"""The page of a workflow."""

import re

import pytest
from playwright.sync_api import expect

import sendoff
from tests.dashboard.browser import MARKUP, PHONE_WIDTH, assert_page_fits, perform_action
from tests.dashboard.fixtures import extract_text, extract_urls, list_job_ids

on_durable_stores = pytest.mark.stores("sqlite", "postgres")
in_memory = pytest.mark.stores("memory")


@pytest.fixture
def fulfil(app, record_call):
    @app.workflow(name="fulfil")
    def fulfil(workflow: sendoff.Workflow) -> bool:
        workflow.run_step(MARKUP, lambda: MARKUP)
        workflow.add_compensation("refund", record_call.job("refunded"))
        workflow.run_jobs("labels", [record_call.job(1), record_call.using(delay=60).job(2)])
        if not workflow.wait_for_signal("approval", bool):
            raise sendoff.Permanent("rejected")
        return True

    return fulfil


@on_durable_stores
def test_page_draws_the_steps_and_sends_a_signal(clock, page, app, fulfil):
    handle = fulfil.enqueue()
    app.drain()
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 700})
    page.goto("job?id=1")
    expect(page.locator("li.step b")).to_have_text([MARKUP, "labels"])
    expect(page.locator("li.step", has_text="labels")).to_contain_text("50% · 1 of 2")
    expect(page.locator("#workflow-compensations .row")).to_have_text("registered refund")
    assert_page_fits(page)

    clock.advance(60)
    app.drain()
    clock.advance(180)
    page.reload()
    expect(page.locator(".awaited")).to_contain_text("approval")
    bars = page.locator(".step-bar rect:not(.track)")
    assert bars.evaluate_all("bars => bars.map(bar => bar.getAttribute('width'))") == [
        *("1.0%", "25.0%", "75.0%")
    ]
    page.get_by_role("button", name="Send signal…").click()
    page.get_by_label("Value as JSON").fill("true")
    perform_action(page, "Send signal", 'Sent signal "approval" to workflow 1.')
    app.drain()
    assert handle.result() is True


@on_durable_stores
def test_workflow_is_resumed_restarted_and_cancelled(page, app, calls, fulfil):
    @app.workflow(name="flaky", retry=sendoff.Retry(attempts=1))
    def flaky(workflow: sendoff.Workflow) -> None:
        workflow.run_step("first", calls.append, "first")
        workflow.run_step("second", calls.remove, "repaired")

    flaky.enqueue()
    app.drain()
    page.goto("job?id=1")
    expect(page.locator("li.step.failed")).to_contain_text("ValueError")
    calls.append("repaired")
    perform_action(page, "Resume", "Retried job 1.")
    app.drain()
    assert (calls, list_job_ids(app, "done")) == (["first"], [1])

    handle = fulfil.enqueue()
    handle.send_signal("approval", False)
    app.drain()
    app.run_now(task="note")
    app.drain()
    page.goto("dead")
    perform_action(page, "Re-run all…", "Nothing was changed")
    page.goto(f"job?id={handle.id}")
    expect(page.locator("#workflow-compensations .row")).to_contain_text("done refund")
    perform_action(page, "Restart…", f"Restarted workflow {handle.id}.")
    app.drain()
    page.reload()
    perform_action(page, "Cancel workflow…", f"Stopping job {handle.id}.")
    app.drain()
    assert calls.count("refunded") == 2


@in_memory
def test_invalid_signal_is_refused_and_its_value_is_never_logged(
    client, app, clock, fulfil, caplog
):
    fulfil.enqueue()
    app.drain()
    clock.advance(60)
    app.drain()
    caplog.set_level("INFO", "sendoff")
    for job_id, name, value, expected_status in (
        (1, "approval", "swordfish", 400),
        (1, "approval", '"swordfish"', 400),
        (1, "", "true", 400),
        (99, "approval", "true", 409),
        (1, "other", '{"password": "swordfish"}', 200),
    ):
        form = {"name": name, "value": value}
        response = client.post(
            f"signal?id={job_id}&back=job?id=1", data=form, follow_redirects=True
        )
        assert response.status_code == expected_status, form
        assert "swordfish" not in response.text + caplog.text
    assert 'other {"password":"***"}' in extract_text(response)


@in_memory
def test_steps_are_paged_and_masked_and_a_child_links_to_its_workflow(client, app, record_call):
    @app.workflow(name="long")
    def long(workflow: sendoff.Workflow, password: str) -> None:
        workflow.run_step("echo", lambda: f"using {password}")
        workflow.run_step("truncated", lambda: password + "x" * 5000)
        workflow.run_step("get_token", lambda: "swordfish-2")
        for index in range(120):
            workflow.run_step(f"row {index}", int)
        workflow.run_job("child", record_call.using(delay=60).job(1))

    long.enqueue("swordfish-1")
    app.drain()
    first_page = client.get("job?id=1")
    second_page = client.get(*extract_urls(first_page, 'rel="next" href'))
    text = extract_text(first_page) + extract_text(second_page)
    assert re.findall(r"row (\d+) step", text) == [str(index) for index in range(120)]
    assert "using ***" in text and "swordfish" not in text
    assert "Workflow Job 1 , step child" in extract_text(client.get("job?id=2"))
    assert "suspended" in extract_text(client.get("jobs?task=long"))
