"""Traces, propagated context, and the sandbox's injected failures."""

from contextvars import ContextVar

import pytest
from opentelemetry import trace

import sendoff
from tests.monitoring.test_tracing import get_spans  # noqa: F401

pytestmark = pytest.mark.stores("memory")

request_id = ContextVar("request_id")


@pytest.fixture
def fulfil(app, calls):
    record = app.task(lambda name: calls.append((name, request_id.get(None))), name="record")

    @app.workflow(name="fulfil")
    def fulfil(workflow):
        workflow.add_compensation("undo", record.job("undo"))
        workflow.run_job("child", record.job("child"))
        workflow.run_step("last", record, "last")

    return fulfil


def test_one_trace_and_one_context_span_a_workflow(app, fulfil, calls, get_spans, sandbox):  # noqa: F811
    app.propagate_context(request_id)
    with trace.get_tracer("shop").start_as_current_span("request") as request, request_id.set("r1"):
        fulfil.enqueue()
    sandbox.fail_step("last", OSError("down"), attempts=1)
    sandbox.advance(5)
    with request_id.set("r2"), trace.use_span(request):
        fulfil.enqueue()
    sandbox.fail_step("last")
    sandbox.run()
    assert calls == [("child", "r1"), ("last", "r1"), ("child", "r2"), ("undo", "r2")]
    spans = [*get_spans("process fulfil"), *get_spans("process record"), *get_spans("step last")]
    assert len(spans) == 5 + 3 + 1
    assert {span.context.trace_id for span in spans} == {request.get_span_context().trace_id}


def test_the_sandbox_fails_the_jobs_of_a_chosen_step(sandbox, fulfil, calls):
    sandbox.fail_step("child")
    fulfil.enqueue()
    sandbox.run()
    assert calls == [("undo", None)]
    assert [*map(type, sandbox.errors)] == [sendoff.Permanent, sendoff.ChildFailed]


def test_sensitive_arguments_are_masked_in_the_errors_of_steps(app, sandbox):
    @app.workflow(sensitive=["card"])
    def pay(workflow, card: str):
        workflow.run_step("charge", int, card)

    handle = pay.enqueue("4242-4242")
    sandbox.run()
    assert "invalid literal" in (error := handle.list_steps()[0].error)
    assert "4242-4242" not in error
