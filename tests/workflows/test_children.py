"""Child jobs: results, failures, re-runs, and the limits that must not deadlock them."""

from datetime import date

import pytest

import sendoff
from sendoff.app.client import get_state
from sendoff.app.workflows import children
from sendoff.core import workflows


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(children, "MAX_CHUNK_SIZE", 3)


def test_results_are_typed_and_in_order_and_the_parent_resumes_once(app, sandbox, calls):
    @app.task
    def get_date(day: int) -> date | None:
        return date(2030, 1, day) if day % 4 else None

    @app.task(keep=60, queue="other")
    def get_kept_date(day: int) -> date:
        return date(2031, 1, day)

    @app.workflow
    def collect(workflow) -> list[date | None]:
        calls.append("run")
        jobs = [get_date.using(priority=day).job(day) for day in range(1, 8)]
        results = workflow.run_jobs("dates", iter([*jobs, get_kept_date.job(8)]))
        assert (len(results), results[-1].year, results[2:4]) == (8, 2031, [date(2030, 1, 3), None])
        assert workflow.run_jobs("none", []) == []
        return results

    handle = collect.enqueue()
    sandbox.run()
    assert handle.result(0) == [*map(get_date, range(1, 8)), date(2031, 1, 8)]
    assert calls == ["run", "run"]


def test_every_way_in_which_a_child_ends_is_counted(app, sandbox):
    @app.task
    def divide(divisor: int) -> float:
        if not divisor:
            raise sendoff.Permanent("division by zero")
        return 1 / divisor

    def build_jobs():
        late = divide.using(delay=60)
        return [
            divide.job(2),
            divide.job(0),
            late.job(4),
            divide.using(queue="idle", expires=5).job(1),
        ]

    @app.workflow
    def tolerate(workflow):
        results = workflow.run_jobs("all", build_jobs(), return_exceptions=True)
        return [str(result).partition("): ")[2][:9] or result for result in results]

    @app.workflow
    def require(workflow):
        try:
            workflow.run_jobs("all", build_jobs())
        except sendoff.ChildFailed as error:
            return [error.failed_count, [failure.index for failure in error.failures]]

    app.pause("idle")
    tolerant, strict = tolerate.enqueue(), require.enqueue()
    sandbox.run()
    assert tolerant.get_progress() == sendoff.Progress(2, 4)
    assert app.cancel(task=divide.name, queue="default") == 2
    sandbox.advance(5)
    assert tolerant.result(0) == [0.5, "Permanent", "Cancelled", "Expired: "]
    assert strict.result(0) == [3, [1, 2, 3]]


def test_a_retry_of_a_dead_child_counts_only_until_its_step_has_ended(app, sandbox, calls):
    @app.task
    def fail_first_call(name: str) -> None:
        calls.append(name)
        if calls.count(name) == 1:
            raise sendoff.Permanent("down")

    @app.workflow
    def wait(workflow):
        jobs = [fail_first_call.job("early"), fail_first_call.using(delay=10).job("late")]
        results = workflow.run_jobs("both", jobs, return_exceptions=True)
        workflow.sleep_for("pause", 10)
        return [result is None for result in results]

    handle = wait.enqueue()
    for _ in range(2):
        sandbox.advance(10 * len(calls[:1]))
        assert app.retry() == 1
    sandbox.advance(10)
    assert calls == ["early", "early", "late", "late"]
    assert handle.result(0) == [True, False]


@pytest.mark.parametrize("action", ["nothing", "retry", "purge"])
def test_a_retried_workflow_runs_only_its_failed_children_again(app, sandbox, calls, action):
    @app.task
    def double(number: int) -> int:
        calls.append(number)
        if number in (1, 4) and calls.count(number) == 1:
            raise sendoff.Permanent("down")
        return 2 * number

    @app.workflow
    def double_all(workflow):
        return list(workflow.run_jobs("all", map(double.job, range(5))))

    handle = double_all.enqueue()
    sandbox.run()
    with pytest.raises(sendoff.JobFailed, match=r'2 children of step "all" failed: job \d+'):
        handle.result(0)
    if action != "nothing":
        assert getattr(app, action)(task=double.name) == 2
        sandbox.run()
    app.retry(handle.id)
    sandbox.run()
    assert handle.result(0) == [0, 2, 4, 6, 8]
    assert sorted(calls) == [0, 1, 1, 2, 3, 4, 4]


def test_an_interrupted_fan_out_continues_after_its_stored_children(
    app, sandbox, calls, record_call
):
    attempts = []

    def generate_jobs():
        attempts.append(None)
        for number in range(10):
            if number == 8 and len(attempts) == 1:
                raise OSError("cannot read the input")
            yield record_call.job(number)

    @app.workflow
    def fan_out(workflow):
        return len(workflow.run_jobs("all", generate_jobs()))

    handle = fan_out.enqueue()
    sandbox.advance(5)
    assert (handle.result(0), calls, len(attempts)) == (10, list(range(10)), 2)


@pytest.mark.parametrize("overflow", ["block", "shed"])
def test_waiting_parents_do_not_deadlock_children_through_limits(app, sandbox, overflow):
    sandbox.queue(
        "default", capacity=2, overflow=overflow, global_concurrency=1, partition_concurrency=1
    )
    square = app.task(lambda number: number**2, name="square").using(partition_key="acme")

    @app.workflow
    def add_squares(workflow):
        return sum(workflow.run_jobs("squares", map(square.job, range(5))))

    for _ in range(2):
        handles = [add_squares.using(partition_key="acme").enqueue() for _ in range(2)]
        sandbox.run()
        assert [handle.result(0) for handle in handles] == [30, 30]


@pytest.mark.parametrize("is_ordered", [False, True])
def test_descendants_with_a_workflows_key_run_within_its_turn(app, sandbox, calls, is_ordered):
    sandbox.queue("default", ordered=is_ordered)
    key = None if is_ordered else "account"

    @app.task(retry=sendoff.Retry(attempts=2))
    def record(name: str) -> None:
        calls.append(name)
        if name == "dead":
            raise OSError("down")

    @app.workflow
    def inner(workflow):
        workflow.run_job("leaf", record.using(order_key=key).job("grandchild"))

    @app.workflow
    def outer(workflow):
        keyed = record.using(order_key=key)
        jobs = [keyed.job("dead"), inner.using(order_key=key).job(), keyed.job("child")]
        workflow.run_jobs("all", jobs, return_exceptions=True)
        workflow.sleep_for("pause", 60)
        workflow.run_step("last", calls.append, "parent")

    outer.using(order_key=key).enqueue()
    record.using(order_key=key).enqueue("follower")
    sandbox.advance(120)
    assert calls == ["dead", "dead", "grandchild", "child", "parent", "follower"]


def test_a_suspended_workflow_is_not_replaced_by_debounce_and_does_not_expire(app, sandbox, calls):
    @app.workflow
    def reindex(workflow, version: int):
        workflow.run_step("start", calls.append, version)
        workflow.sleep_for("pause", 60)
        workflow.run_step("end", calls.append, -version)

    debounced = reindex.using(debounce_key="document", debounce_delay=1)
    debounced.using(expires=5).enqueue(1)
    for version in (2, 3):
        sandbox.advance(10)
        debounced.enqueue(version)
    sandbox.advance(200)
    assert calls == [1, -1, 3, -3]


@pytest.mark.stores("memory")
def test_nesting_is_limited(app, sandbox, monkeypatch):
    monkeypatch.setattr(workflows, "MAX_NESTING_DEPTH", 3)

    @app.workflow
    def recurse(workflow):
        workflow.run_job("deeper", recurse.job())

    handle = recurse.enqueue()
    sandbox.run()
    with pytest.raises(sendoff.JobFailed, match="limit of 3 nested workflows"):
        handle.result(0)
    assert len(sandbox.dead()) == 4


@pytest.mark.stores("memory")
@pytest.mark.parametrize("option", ["idempotency_key", "debounce_key", "tx"])
def test_a_child_refuses_options_that_could_drop_it(app, sandbox, record_call, option):
    job = record_call.using(**{option: "value"}).job(1)
    handle = app.workflow(lambda workflow: workflow.run_job("a", job), name="parent").enqueue()
    sandbox.run()
    with pytest.raises(sendoff.JobFailed, match=f"`{option}`"):
        handle.result(0)


def test_a_replay_reads_only_the_large_results_of_finished_children(app, sandbox, monkeypatch):
    repeat = app.task(lambda length: "x" * length or None, name="repeat")
    store, step_ids = get_state(app).store.workflows, []
    read_children = store.read_children

    def record_read(step_id, *arguments):
        step_ids.append(step_id)
        return read_children(step_id, *arguments)

    @app.workflow
    def chain(workflow):
        return [workflow.run_job(str(length), repeat.job(length)) for length in (0, 1, 2, 600)]

    monkeypatch.setattr(store, "read_children", record_read)
    handle = chain.enqueue()
    sandbox.run()
    assert (handle.result(0), len(step_ids)) == ([None, "x", "xx", "x" * 600], 1)
