"""Context variables that travel from an enqueue to handlers and log records."""

import asyncio
import json
import logging
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from uuid import uuid4

import pytest

import sendoff
from sendoff.core.cloudevents import build_attributes
from sendoff.core.message import decode_message

in_memory = pytest.mark.stores("memory")

tenant = ContextVar("tenant", default="nobody")
request_id = ContextVar("request_id")


@dataclass
class Account:
    id: int


def run_as(value, function, *arguments):
    def call():
        tenant.set(value)
        return function(*arguments)

    return copy_context().run(call)


@pytest.fixture(autouse=True)
def declare_variables(app):
    app.propagate_context(tenant, request_id)


@pytest.fixture
def record_tenant(app, calls):
    return app.task(lambda label: calls.append((label, tenant.get())), name="record_tenant")


def test_context_reaches_handlers_children_and_subscribers(app, record_tenant, calls):
    orders, value = app.exchange("orders"), uuid4()

    @orders.subscribe("#")
    def ship(label: str) -> None:
        record_tenant(label)

    @app.task
    async def enqueue_children() -> None:
        await record_tenant.aenqueue("child")
        await orders.apublish("order.new", "subscriber")

    run_as(value, enqueue_children.enqueue)
    run_as("acme", app.enqueue_many, [record_tenant.job("many")])
    run_as("é\n%41", lambda: asyncio.run(orders.apublish("order.new", "text")))
    app.drain()
    assert dict(calls) == {"child": value, "subscriber": value, "many": "acme", "text": "é\n%41"}


@in_memory
def test_job_does_not_inherit_the_value_of_the_workers_starter(record_tenant, run_jobs, calls):
    record_tenant.enqueue("unset")
    run_as("starter", run_jobs)
    assert calls == [("unset", "nobody")]


@in_memory
def test_batch_takes_only_items_with_equal_variables(app, run_jobs, calls):
    @app.batch(size=10)
    def store_rows(rows: list[int]) -> None:
        calls.append((tenant.get(), rows))

    for row in range(4):
        run_as("ab"[row % 2], store_rows.enqueue, row)
    run_jobs()
    assert {row: name for name, rows in calls for row in rows} == dict(enumerate("abab"))


@in_memory
def test_mixed_batch_has_the_common_values_and_a_context_for_each_item(app, calls):
    @app.batch(size=10, mix_contexts=True)
    def store_rows(rows: list[int]) -> None:
        tenants = [context[tenant] for context in sendoff.current().item_contexts]
        calls.append((request_id.get(), tenant.get(), rows, tenants))

    def enqueue_rows():
        request_id.set(7)
        run_as("a", store_rows.enqueue, 1)
        run_as("b", store_rows.enqueue, 2)

    copy_context().run(enqueue_rows)
    app.drain()
    assert calls == [(7, "nobody", [1, 2], ["a", "b"])]


@in_memory
def test_records_of_a_retry_a_death_and_an_expiry_have_the_variables(app, clock, caplog):
    @app.task(retry=sendoff.Retry(attempts=2))
    def fail(is_permanent: bool) -> None:
        raise sendoff.Permanent if is_permanent else ValueError

    run_as("retried", fail.enqueue, False)
    run_as("dead", fail.enqueue, True)
    run_as("expired", fail.using(expires=1).enqueue, True)
    clock.advance(2)
    app.drain()
    levels = {record.tenant: record.levelname for record in reversed(caplog.records)}
    assert levels == {"retried": "WARNING", "dead": "ERROR", "expired": "ERROR"}


@in_memory
def test_json_formatter_adds_the_variables_to_any_record(app, calls):
    @app.task
    def format_record() -> None:
        calls.append(sendoff.JsonFormatter().format(logging.makeLogRecord({"msg": "hello"})))

    run_as("acme", format_record.enqueue)
    app.drain()
    assert json.loads(calls[0])["tenant"] == "acme"


@in_memory
def test_other_types_must_be_declared(app, record_tenant, calls):
    with pytest.raises(sendoff.InvalidJob, match=r"propagate_context\(tenant, type="):
        run_as(Account(7), record_tenant.enqueue, "refused")
    with pytest.raises(sendoff.InvalidJob, match='"tenant" makes the context of the job larger'):
        run_as("x" * 3000, record_tenant.enqueue, "refused")
    app.propagate_context(tenant, type=Account)
    run_as(Account(7), record_tenant.enqueue, "declared")
    app.drain()
    assert calls == [("declared", Account(7))]


@in_memory
def test_job_waits_if_a_stored_value_no_longer_matches_its_type(app, record_tenant, calls):
    run_as("acme", record_tenant.enqueue, "old")
    app.propagate_context(tenant, type=Account)
    app.drain()
    assert calls == []
    assert [(job.state, job.attempts) for job in app.jobs()] == [("scheduled", 0)]


@in_memory
def test_invalid_declarations_are_refused(app):
    with pytest.raises(sendoff.ConfigurationError, match="'tenant' is not one"):
        app.propagate_context("tenant")
    with pytest.raises(
        sendoff.ConfigurationError, match='two context variables are named "tenant"'
    ):
        app.propagate_context(ContextVar("tenant"))


@in_memory
def test_message_carries_the_context_in_a_printable_attribute(app):
    run_as("é", app.exchange("orders").publish, "order.new", 1)
    attributes = build_attributes(decode_message(app.jobs()[0].payload))
    assert attributes["sendoffcontext"] == '{"variables":{"tenant":"%C3%A9"}}'


def test_context_reaches_workflow_steps_children_and_failure_callbacks(app, record_tenant, calls):
    @app.workflow
    def fulfil(workflow: sendoff.Workflow) -> None:
        workflow.add_compensation("undo", record_tenant.job("compensation"))
        workflow.run_job("child", record_tenant.job("child"))
        workflow.run_step("step", record_tenant.__call__, "step")
        raise sendoff.Permanent

    fulfil.on_failure(name="refund")(lambda failed: record_tenant("callback"))
    run_as("acme", fulfil.enqueue)
    app.drain()
    assert dict(calls) == dict.fromkeys(["child", "step", "compensation", "callback"], "acme")
