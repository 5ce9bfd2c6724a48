"""A sandbox on the application's real test database."""

import time
from contextlib import closing

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

import sendoff
from sendoff.testing import Sandbox
from tests.support.clock import START

pytestmark = pytest.mark.stores("sqlite", "postgres")


@pytest.fixture
def session(sandbox_url):
    engine = create_engine(sandbox_url)
    with Session(engine) as session:
        yield session
    engine.dispose()


def test_rollback_removes_the_job_and_commit_keeps_it(shop, sandbox, session):
    calls = []
    task = shop.task(name="task")(lambda name: calls.append(name))
    for name, end_transaction in ("rolled back", session.rollback), ("kept", session.commit):
        task.using(tx=session, delay=60).enqueue(name)
        assert sandbox.enqueued() == []
        end_transaction()
    assert [job.arguments for job in sandbox.enqueued()] == [{"name": "kept"}]
    assert (sandbox.advance(59), sandbox.advance(1), calls) == (0, 1, ["kept"])


def test_rolled_back_complete_is_retried(shop, sandbox, session):
    @shop.task
    def pay():
        job = sendoff.current()
        job.complete(tx=session)
        (session.rollback if job.attempt == 1 else session.commit)()

    pay.enqueue()
    assert (sandbox.advance(60), shop.jobs(), len(sandbox.enqueued())) == (2, [], 1)


def test_each_sandbox_starts_with_no_jobs_keys_or_schedule_state(shop, sandbox_url):
    task = shop.task(name="task")(lambda: None)
    shop.cron("@hourly", task.job())
    for _ in range(2):
        with Sandbox(shop, sandbox_url, start=START) as sandbox:
            assert (sandbox.enqueued(), sandbox.advance(3600)) == ([], 1)
            assert task.using(idempotency_key="a", order_key="a").enqueue().admission == "accepted"


def test_real_time_is_restored_even_if_a_transaction_is_left_open(shop, sandbox_url, session):
    task = shop.task(name="task")(lambda: None)
    with Sandbox(shop, sandbox_url, start=START):
        task.using(tx=session).enqueue()
    session.rollback()
    with closing(sendoff.App(sandbox_url)) as other:
        other.task(name="task")(lambda: None).enqueue()
        assert other.jobs()[0].created_at == pytest.approx(time.time(), abs=60)


def test_database_with_jobs_is_rejected_and_unchanged(app, url):
    app.task(name="task")(lambda: None).enqueue()
    with pytest.raises(sendoff.ConfigurationError, match="only tests use"), Sandbox(app, url):
        pass
    assert len(app.jobs()) == 1
