"""A job whose arguments the worker's code does not accept."""

import pytest

import sendoff
from sendoff.core.outcome import MAX_UNDECODABLE_DELAY, UNDECODABLE_TIMEOUT
from sendoff.monitoring.doctor import diagnose
from sendoff.monitoring.explain import explain_job
from sendoff.monitoring.snapshot import StoreSnapshot

pytestmark = pytest.mark.stores("sqlite", "postgres")


@pytest.fixture
def new_app(app, url, clock, calls):
    """The next release of `app`, with one pending job that has a new parameter."""
    new_app = sendoff.App(url)
    new_app._producer.store.clock = lambda: clock.now.timestamp()

    @app.task(name="send_email", retry=sendoff.Retry(attempts=1))
    def send_old_email(user_id: int): ...

    @new_app.task(name="send_email", retry=sendoff.Retry(attempts=1))
    def send_email(user_id: int, language: str = "en"):
        calls.append((language, sendoff.current().attempt))

    send_email.enqueue(7, language="de")
    yield new_app
    new_app.close()


def list_undecodable_findings(app):
    findings = diagnose(StoreSnapshot(app._get_store())).findings
    return [finding.evidence for finding in findings if finding.check == "undecodable"]


def test_job_waits_for_new_code_without_spending_attempts(app, new_app, clock, calls):
    for _ in range(3):
        clock.advance(MAX_UNDECODABLE_DELAY)
        app.drain()
    explanation = explain_job(StoreSnapshot(app._get_store()), 1)
    assert explanation.reason == "undecodable"
    assert "language" in explanation.text
    assert "within 59 min" in explanation.text
    clock.advance(MAX_UNDECODABLE_DELAY)
    new_app.drain()
    assert (calls, list_undecodable_findings(app)) == ([("de", 1)], [])


def test_job_is_dead_after_the_timeout_which_a_rerun_resets(app, new_app, clock):
    states = []
    for seconds in (2 * UNDECODABLE_TIMEOUT, UNDECODABLE_TIMEOUT - 60, 60):
        clock.advance(seconds)
        app.drain()
        states.append(app.jobs()[0].state)
    app.retry(1)
    app.drain()
    assert [*states, app.jobs()[0].state] == ["scheduled", "scheduled", "dead", "scheduled"]


def test_doctor_reports_a_message_that_its_subscriber_cannot_decode(app, clock):
    orders = app.exchange("orders")

    @orders.subscribe("order.created", name="ship_order")
    def ship_order(order_id: int): ...

    orders.publish("order.created", "not a number")
    app.drain()
    [evidence] = list_undecodable_findings(app)
    assert "1 job of ship_order" in evidence
