"""Contention, backlogs, long uptimes and clock skew."""

import random
import re
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")

INDEX_READS = """
SELECT sum(idx_tup_read) + (SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 'jobs')
FROM pg_stat_user_indexes WHERE relname = 'jobs'
"""
OTHER_SESSIONS = """
SELECT pid FROM pg_stat_activity
WHERE datname = current_database() AND application_name = 'sendoff'
"""


def test_many_workers_producers_and_maintenance_run_concurrently_without_errors(cluster, store):
    cluster.add_code("""
        app.queue("default", capacity=100_000)
        app.queue("limited", global_concurrency=3)
    """)
    cluster.execute("CREATE TABLE charges (process integer)")
    cluster.release()
    workers = [cluster.start_ready_worker("--processes", 2) for _ in range(2)]
    quick, charge = cluster.get_task("quick"), cluster.get_task("charge")

    def produce(seed):
        generator = random.Random(seed)
        for iteration in range(40):
            keys = generator.sample("abcdef", 3)
            jobs = [quick.using(order_key=key).job(f"{seed}-{iteration}-{key}") for key in keys]
            jobs += [
                quick.using(queue="limited").job(f"{seed}-{iteration}"),
                quick.using(idempotency_key=str(iteration)).job(f"once-{iteration}"),
                quick.using(delay=0.1, expires=3600).job(f"{seed}-{iteration}-late"),
                charge.job(f"{seed}-{iteration}-charge"),
            ]
            with closing(cluster.connect()) as connection, connection:
                cluster.app.enqueue_many(jobs, tx=connection)
            cluster.app.cancel(quick.using(delay=3600).enqueue("cancelled").id)
            cluster.app.status()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(produce, range(4)))
    cluster.wait_until_empty()
    ended = cluster.list_labels("start")
    assert len(ended) == len(set(ended)) == 4 * 40 * 6 + 40
    assert len(cluster.execute("SELECT * FROM charges")) == 4 * 40
    for worker in workers:
        assert not re.search("locked|deadlock|ERROR|Traceback", worker.output)
    if store == "postgres":
        deadlocks = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"
        assert cluster.execute(deadlocks) == [(0,)]


def test_other_keys_progress_beside_a_key_that_holds_100_000_jobs(cluster):
    cluster.enqueue("hold", *["crowd"] * 100_000, order_key="crowded")
    for key in range(20):
        cluster.enqueue("quick", *range(10), order_key=str(key))
    cluster.start_worker()
    cluster.wait_for("end", count=200)
    assert cluster.list_labels("start").count("crowd") == 1


@pytest.mark.stores("postgres")
def test_claims_read_few_rows_despite_an_old_snapshot_stale_statistics_and_a_hot_key(cluster):
    cluster.app.status()
    cluster.execute("ALTER TABLE sendoff.jobs SET (autovacuum_enabled = off); ANALYZE sendoff.jobs")
    with cluster.connect() as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT 1")
        cluster.enqueue("quick", *["crowd"] * 50_000, order_key="crowded", queue="other")
        cluster.enqueue("quick", *range(20_000))
        cluster.add_code('app.queue("default", global_concurrency=20)')
        assert cluster.start_worker("--drain", "--queues", "default").wait(90) == 0
    cluster.close()
    # A session reports what it has read by the time it ends.
    wait_until(lambda: not cluster.execute(OTHER_SESSIONS))
    assert len(cluster.list_events("end")) == 20_000
    # Searching from the start for each claim of 20 would read 500 rows a job.
    assert cluster.execute(INDEX_READS)[0][0] / 20_000 < 100


@pytest.mark.stores("sqlite")
def test_sqlite_files_stop_growing_and_shrink_back_after_a_long_reader(cluster):
    path = Path(cluster.url.removeprefix("sqlite:///"))
    log = path.with_name(f"{path.name}-wal")

    def enqueue_and_drain(rounds):
        for _ in range(rounds):
            cluster.enqueue("quick", *range(200), headers={"padding": "x" * 5000})
            cluster.wait_until_empty()

    cluster.start_ready_worker()
    with closing(sqlite3.connect(path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM sqlite_schema").fetchall()
        enqueue_and_drain(20)
        assert log.stat().st_size > 20e6
    enqueue_and_drain(40)
    # 60 MB of jobs have passed through.
    assert path.stat().st_size < 4e6
    assert log.stat().st_size < 20e6


@pytest.mark.stores("postgres")
def test_hosts_whose_clocks_are_wrong_by_an_hour_change_nothing(cluster, monkeypatch):
    def start_host(error):
        cluster.add_to_every_process(f"""
            import time
            get_time, get_time_ns = time.time, time.time_ns
            time.time = lambda: get_time() + {error}
            time.time_ns = lambda: get_time_ns() + {error} * 10**9
        """)
        return cluster.start_ready_worker()

    cluster.enqueue("hold")
    start_host(-3600)
    cluster.wait_for("start")
    start_host(3600)
    get_time = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: get_time() - 3600)
        cluster.enqueue("quick", "soon", delay=0.2, expires=1800)
        [later] = cluster.enqueue("quick", "later", delay=1800)
    cluster.wait_for_lease_expiry()
    cluster.release()
    wait_until(lambda: [job.id for job in cluster.app.jobs()] == [later.id])
    assert cluster.list_labels("start") == ["hold", "soon"]
