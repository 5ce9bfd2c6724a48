"""Connections to PostgreSQL that break, stop responding, or go through a pooler."""

import asyncio
from contextlib import closing

import pytest

import sendoff
from harness import PgBouncer
from tests.supervisor.cluster import WorkerCluster, is_alive
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")


@pytest.fixture
def pgbouncer(postgres):
    with PgBouncer(postgres) as pgbouncer:
        yield pgbouncer


def test_claim_whose_reply_is_lost_leaves_no_job_claimed(cluster, proxy):
    cluster.enqueue("quick", *range(5), order_key="key")
    lost = proxy.cut_reply_to(b'"claim_requests":[{')
    cluster.start_worker(url=proxy.get_proxied_url(cluster.url))
    cluster.wait_until_empty()
    assert lost.is_set()
    starts = [(event.label, event.attempt) for event in cluster.list_events("start")]
    assert starts == [(label, 1) for label in "01234"]


def test_ack_whose_reply_is_lost_counts_once(cluster, proxy):
    cluster.add_code('app.queue("default", capacity=2, overflow="reject")')
    [first, _] = cluster.enqueue("hold", "first", "second", order_key="key")
    cluster.start_worker(url=proxy.get_proxied_url(cluster.url))
    cluster.wait_for("start")
    lost = proxy.cut_reply_to(b'"finished_ids":[%d]' % first.id)
    cluster.release("first")
    cluster.wait_for("start", "second")
    assert lost.is_set()
    cluster.enqueue("hold", "third", order_key="key")
    with pytest.raises(sendoff.QueueFull):
        cluster.enqueue("hold", "fourth")
    cluster.release()
    cluster.wait_until_empty()
    assert cluster.list_labels("start") == ["first", "second", "third"]


def test_enqueue_whose_reply_is_lost_raises_and_is_safe_to_repeat_with_a_key(project, url, proxy):
    with closing(WorkerCluster(project, proxy.get_proxied_url(url))) as cluster:
        proxy.cut_reply_to(b"only-once")
        with pytest.raises(sendoff.OutcomeUnknown, match="unknown whether the write was stored"):
            cluster.enqueue("quick", idempotency_key="only-once")
        [repeated] = cluster.enqueue("quick", idempotency_key="only-once")
        assert repeated.admission == "duplicate"
        assert [job.id for job in cluster.app.jobs()] == [repeated.id]


@pytest.mark.parametrize("fault", ["cut", "silence"])
def test_aenqueue_that_gets_no_reply_raises_and_leaves_the_loop_free(
    project, url, proxy, fault, monkeypatch
):
    async def produce(task):
        await task.aenqueue("before")
        proxy.cut_reply_to(b"unanswered") if fault == "cut" else proxy.silence()
        monkeypatch.setattr("sendoff.stores.postgres.base.DEFAULT_TIMEOUT", 1)
        unanswered = asyncio.create_task(task.aenqueue("unanswered"))
        await asyncio.sleep(0)
        assert not unanswered.done()
        with pytest.raises(sendoff.OutcomeUnknown):
            await unanswered
        monkeypatch.undo()
        return await task.aenqueue("after")

    with closing(WorkerCluster(project, proxy.get_proxied_url(url))) as cluster:
        assert asyncio.run(produce(cluster.get_task("quick"))).admission == "accepted"


def test_every_job_runs_once_though_connections_keep_being_cut(cluster, proxy):
    worker = cluster.start_ready_worker(url=proxy.get_proxied_url(cluster.url))
    for start in range(0, 2000, 200):
        cluster.enqueue("quick", *range(start, start + 200))
        cluster.wait_for("start", count=start + 1)
        proxy.cut()
    cluster.wait_until_empty()
    assert sorted(map(int, cluster.list_labels("start"))) == list(range(2000))
    assert worker.output.count("has started") == 1


def test_jobs_run_after_the_listening_connection_dies_silently(cluster, proxy):
    cluster.start_ready_worker(url=proxy.get_proxied_url(cluster.url))
    wait_until(lambda: proxy.silence(containing=b"LISTEN"))
    for number in range(3):
        cluster.enqueue("quick", number)
        cluster.wait_for("end", str(number))


def test_worker_keeps_its_job_when_every_connection_stops_responding(project, url, proxy):
    with closing(WorkerCluster(project, url, lease=None)) as cluster:
        cluster.enqueue("hold")
        cluster.start_worker(url=proxy.get_proxied_url(url))
        child = cluster.wait_for("start").pid
        cluster.start_ready_worker("--queues", "other")
        assert proxy.silence()
        cluster.enqueue("quick")
        cluster.wait_for_lease_expiry()
        cluster.release()
        cluster.wait_until_empty()
        assert [event.pid for event in cluster.list_events("start")] == [child, child]
        assert is_alive(child)


def test_everything_works_through_pgbouncer_in_transaction_mode(project, url, pgbouncer):
    with closing(WorkerCluster(project, pgbouncer.get_pooled_url(url))) as cluster:
        cluster.execute("CREATE TABLE charges (process integer)")
        worker = cluster.start_ready_worker("--processes", 2)
        with cluster.connect() as connection:
            cluster.get_task("quick").using(tx=connection).enqueue("in-transaction")
        cluster.enqueue("quick", *range(200), order_key="key")
        cluster.enqueue("charge")
        cluster.release()
        cluster.wait_until_empty()
        assert [label for label in cluster.list_labels("end") if label.isdigit()] == [
            *map(str, range(200))
        ]
        assert len(cluster.execute("SELECT * FROM charges")) == 1
        assert "WARNING" not in worker.output
        pgbouncer.kill()
        pgbouncer.start()
        cluster.enqueue("quick", "after-restart")
        cluster.wait_until_empty()
        assert len(cluster.list_events("end")) == 203
