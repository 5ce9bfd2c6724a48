"""The termination of a workflow: cancelled children, compensations and re-runs."""

import pytest

import sendoff
from sendoff.app.workflows import children
from tests.workflows.helpers import count_workflow_rows


@pytest.fixture
def undo(app, calls):
    @app.task(name="undo", retry=sendoff.Retry(attempts=2, base=10))
    def undo(name: str) -> None:
        calls.append(name)
        if name == "failing":
            raise OSError("down")

    return undo


def test_compensations_run_last_first_and_one_at_a_time(app, sandbox, undo, calls):
    @app.workflow
    def book(workflow):
        workflow.add_compensation("first", undo.using(order_key="trip").job("first"))
        workflow.add_compensation("second", undo.using(queue="other").job("failing"))
        workflow.sleep_for("pause", 1)
        workflow.add_compensation("third", undo.job("third"))
        raise sendoff.Permanent("sold out")

    handle = book.using(order_key="trip").enqueue()
    sandbox.advance(5)
    assert calls == ["third", "failing"]
    with pytest.raises(sendoff.RetryRefused, match="wait until they have all run"):
        app.retry(handle.id, restart=True)
    sandbox.advance(60)
    assert calls == ["third", "failing", "failing", "first"]
    states = [step.state for step in app.get_workflow(handle.id).compensations]
    assert states == ["done", "failed", "done"]
    app.purge(handle.id)
    assert sandbox.run() == 0


def test_a_compensated_workflow_can_only_restart(app, sandbox, undo, calls):
    uids = []

    @app.workflow
    def book(workflow):
        workflow.run_step("charge", lambda: uids.append(sendoff.current().uid))
        workflow.add_compensation("refund", undo.job("refund"))
        if len(uids) < 3:
            raise sendoff.Permanent("sold out")

    handle = book.enqueue()
    for _ in range(2):
        sandbox.run()
        with pytest.raises(sendoff.RetryRefused, match="restart=True"):
            app.retry(handle.id)
        assert app.retry() == 0
        assert app.retry(handle.id, restart=True) == 1
    sandbox.run()
    assert (handle.result(0), calls, len(set(uids))) == (None, ["refund", "refund"], 3)


def test_cancellation_reaches_descendants_and_leaves_no_rows(
    app, url, sandbox, undo, calls, monkeypatch
):
    monkeypatch.setattr(children, "MAX_CHUNK_SIZE", 2)

    @app.workflow
    def inner(workflow):
        workflow.add_compensation("undo", undo.job("inner"))
        workflow.run_job("leaf", undo.using(delay=60).job("never"))

    @app.workflow
    def outer(workflow):
        workflow.add_compensation("undo", undo.using(delay=1).job("outer"))
        delayed_jobs = [undo.using(delay=60).job("never")] * 4
        workflow.run_jobs("all", [*delayed_jobs, inner.job()])

    handle = outer.enqueue()
    sandbox.run()
    assert handle.cancel()
    sandbox.advance(120)
    assert (calls, app.jobs()) == (["inner", "outer"], [])
    assert url == "memory://" or count_workflow_rows(url) == 0


@pytest.fixture
def reserve(app, calls):
    @app.task(name="reserve")
    def reserve() -> str:
        calls.append("reserve")
        if calls.count("reserve") == 1:
            raise sendoff.Permanent("sold out")
        return "seat"

    return reserve


@pytest.fixture
def book_nested(app, undo, reserve):
    @app.workflow
    def inner(workflow):
        return workflow.run_job("reserve", reserve.job())

    @app.workflow
    def outer(workflow):
        workflow.add_compensation("refund", undo.job("refund"))
        return workflow.run_job("inner", inner.job())

    return outer


@pytest.mark.parametrize("filters", [{"all": True}, {"queue": "default"}])
def test_bulk_cancellation_skips_compensations(app, sandbox, undo, calls, filters):
    @app.workflow
    def book(workflow):
        workflow.add_compensation("refund", undo.job("refund"))
        workflow.run_job("reserve", undo.using(delay=60).job("never"))

    book.enqueue()
    sandbox.run()
    assert (app.cancel(**filters), app.cancel(**filters)) == (2, 0)
    sandbox.advance(120)
    assert (calls, app.jobs()) == (["refund"], [])


@pytest.mark.parametrize("selector", ["id", "task"])
def test_a_compensation_can_be_cancelled_explicitly(app, sandbox, undo, calls, selector):
    @app.workflow
    def book(workflow):
        workflow.add_compensation("refund", undo.using(delay=60).job("refund"))
        raise sendoff.Permanent("sold out")

    book.enqueue()
    sandbox.run()
    [job] = app.jobs(task="undo")
    assert app.cancel(**{selector: getattr(job, selector)}) == 1
    sandbox.advance(120)
    assert calls == []


def test_a_retried_child_of_a_dead_workflow_runs_once(app, sandbox, reserve, calls):
    @app.workflow
    def book(workflow):
        return workflow.run_job("reserve", reserve.job())

    handle = book.enqueue()
    sandbox.run()
    assert app.retry(task="reserve") == 1
    sandbox.run()
    assert calls == ["reserve"] * 2
    app.retry(handle.id)
    sandbox.run()
    assert (handle.result(0), calls) == ("seat", ["reserve"] * 2)


def test_descendants_of_a_compensated_workflow_cannot_be_retried(app, sandbox, book_nested, calls):
    book_nested.enqueue()
    sandbox.run()
    assert app.retry() == 0
    _, inner_job, reserve_job = sandbox.dead()
    for job in (inner_job, reserve_job):
        with pytest.raises(sendoff.RetryRefused, match="restart that workflow"):
            app.retry(job.id, restart=True)
    sandbox.run()
    assert (calls, len(sandbox.dead())) == (["reserve", "refund"], 3)


@pytest.mark.parametrize("action", ["restart", "purge"])
def test_dead_descendants_are_deleted_with_compensated_steps(app, sandbox, book_nested, action):
    handle = book_nested.enqueue()
    sandbox.run()
    assert app.purge(handle.id) if action == "purge" else app.retry(handle.id, restart=True)
    sandbox.run()
    assert sandbox.dead() == []


def test_a_dead_compensation_can_be_retried(app, sandbox, reserve, calls):
    @app.workflow
    def book(workflow):
        workflow.add_compensation("undo", reserve.job())
        raise sendoff.Permanent("declined")

    book.enqueue()
    sandbox.run()
    assert app.retry() == 1
    sandbox.run()
    assert calls == ["reserve"] * 2


def test_a_dead_childs_order_key_does_not_block_a_compensation(app, sandbox, undo, reserve, calls):
    @app.workflow
    def book(workflow):
        workflow.add_compensation("release", undo.using(order_key="trip").job("release"))
        workflow.run_job("reserve", reserve.using(order_key="trip").job())

    book.enqueue()
    sandbox.run()
    assert calls == ["reserve", "release"]
