"""Storing jobs: individually, in bulk, and from concurrent callers."""

import asyncio
import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

import sendoff
from tests.support.waiting import wait_until


def get_stored_values(app):
    return {job.id: json.loads(job.payload)["value"] for job in app.jobs(limit=10**6)}


@pytest.fixture
def commits(app, monkeypatch):
    """Counts the store's commits, and holds them for as long as `unblocked` is clear."""

    class Commits:
        count = 0
        unblocked = threading.Event()

    def enqueue(batches):
        Commits.count += 1
        assert Commits.unblocked.wait(60)
        return insert_jobs(batches)

    insert_jobs = app._producer.store.insert_jobs
    monkeypatch.setattr(app._producer.store, "insert_jobs", enqueue)
    yield Commits
    Commits.unblocked.set()


async def start_all(coroutines):
    tasks = list(map(asyncio.create_task, coroutines))
    await asyncio.sleep(0)
    return tasks


def test_each_way_of_enqueueing_stores_its_jobs_and_runs_none(app, record_call, calls):
    handles = [
        record_call.enqueue(0),
        asyncio.run(record_call.aenqueue(value=1)),
        *app.enqueue_many(record_call.job(number) for number in (2, 3)),
        *asyncio.run(
            app.aenqueue_many([record_call.job(4), record_call.using(queue="other").job(5)])
        ),
    ]
    assert get_stored_values(app) == {handle.id: number for number, handle in enumerate(handles)}
    assert {handle.admission for handle in handles} == {"accepted"}
    assert app.enqueue_many([]) == calls == []


@pytest.mark.stores("sqlite", "postgres")
def test_returned_enqueue_is_visible_to_other_connections(url, record_call):
    handle = record_call.enqueue("stored")
    with closing(sendoff.App(url)) as other:
        assert get_stored_values(other) == {handle.id: "stored"}


@pytest.mark.stores("sqlite")
def test_sqlite_commits_wait_for_the_disk(app, record_call, url):
    record_call.enqueue(0)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        connection.executescript("""
            CREATE TABLE settings (synchronous);
            CREATE TRIGGER spy AFTER INSERT ON sendoff_jobs
            BEGIN INSERT INTO settings SELECT * FROM pragma_synchronous; END;
        """)
        record_call.enqueue(1)
        app.enqueue_many([record_call.job(2), record_call.job(3)])
        full = 2
        assert connection.execute("SELECT * FROM settings").fetchall() == [(full,)] * 3


@pytest.mark.stores("postgres")
def test_postgres_commits_keep_the_servers_durability(app, record_call, url):
    record_call.enqueue(0)
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("""
            CREATE TABLE settings (synchronous_commit text);
            CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO public.settings VALUES (current_setting('synchronous_commit'));
                RETURN NULL;
            END $$;
            CREATE CONSTRAINT TRIGGER spy AFTER INSERT ON sendoff.jobs
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION spy();
        """)
        record_call.enqueue(1)
        app.enqueue_many([record_call.job(2), record_call.job(3)])
        assert connection.execute("SELECT * FROM settings").fetchall() == [("on",)] * 3


def test_options_are_written_on_the_job_and_leave_the_task_unchanged(app, record_call):
    urgent = record_call.using(priority=7, queue="mail")
    urgent.using(headers={"trace": "a"}).enqueue(0)
    urgent.enqueue(1)
    record_call.enqueue(2)
    assert [(job.task, job.queue, job.priority, job.headers) for job in app.jobs()] == [
        ("note", "mail", 7, '{"trace":"a"}'),
        ("note", "mail", 7, None),
        ("note", "default", 0, None),
    ]


def test_enqueue_many_is_all_or_nothing(app, record_call):
    app.queue("small", capacity=1, overflow="reject")
    small = record_call.using(queue="small")
    with pytest.raises(sendoff.InvalidJob):
        app.enqueue_many(record_call.job(value) for value in (1, 2, object()))
    with pytest.raises(ZeroDivisionError):
        app.enqueue_many(record_call.job(1 // value) for value in (1, 0))
    with pytest.raises(sendoff.QueueFull):
        app.enqueue_many([record_call.job(1), small.job(2), small.job(3)])
    assert app.jobs() == []


def test_threads_that_enqueue_at_once_each_get_their_own_job(app, record_call):
    with ThreadPoolExecutor(16) as pool:
        handles = list(pool.map(record_call.enqueue, range(200)))
    assert get_stored_values(app) == {handle.id: number for number, handle in enumerate(handles)}


def test_event_loops_that_enqueue_at_once_each_get_their_own_jobs(app, record_call):
    async def produce(first):
        return await asyncio.gather(
            record_call.aenqueue(first),
            app.aenqueue_many(
                [record_call.job(first + 1), record_call.using(priority=1).job(first + 2)]
            ),
            record_call.aenqueue(first + 3),
        )

    with ThreadPoolExecutor(4) as pool:
        rounds = pool.map(asyncio.run, map(produce, range(0, 80, 4)))
    handles = [handle for first, many, last in rounds for handle in (first, *many, last)]
    assert get_stored_values(app) == {handle.id: number for number, handle in enumerate(handles)}


@pytest.mark.stores("sqlite", "postgres")
def test_enqueues_that_arrive_during_a_commit_share_the_next(app, record_call, commits):
    async def produce():
        tasks = await start_all(map(record_call.aenqueue, range(100)))
        commits.unblocked.set()
        return await asyncio.gather(*tasks)

    handles = asyncio.run(produce())
    assert commits.count <= 2
    assert get_stored_values(app) == {handle.id: number for number, handle in enumerate(handles)}


def test_refused_and_blocked_jobs_hold_up_no_others(app, record_call):
    for overflow in ("reject", "block"):
        app.queue(overflow, capacity=1, overflow=overflow)
        record_call.using(queue=overflow).enqueue("filler")

    async def produce():
        blocked, rejected, *others = await start_all(
            record_call.using(queue=queue, block_for=100).aenqueue(queue)
            for queue in ("block", "reject", *["default"] * 20)
        )
        await asyncio.gather(*others)
        with pytest.raises(sendoff.QueueFull):
            await rejected
        assert blocked.cancel()

    asyncio.run(produce())
    assert sorted(get_stored_values(app).values()) == ["default"] * 20 + ["filler"] * 2


@pytest.mark.stores("sqlite", "postgres")
def test_cancelled_aenqueue_disturbs_no_other(app, record_call, commits, caplog):
    async def produce():
        tasks = await start_all(map(record_call.aenqueue, range(40)))
        for task in tasks[::2]:
            assert task.cancel()
        commits.unblocked.set()
        return await asyncio.gather(*tasks[1::2], record_call.aenqueue(41))

    handles = asyncio.run(produce())
    jobs = get_stored_values(app)
    assert [jobs[handle.id] for handle in handles] == list(range(1, 42, 2))
    assert len(set(jobs.values())) == len(jobs)
    assert not caplog.records


@pytest.mark.stores("sqlite", "postgres")
def test_event_loop_that_closes_during_its_enqueue_disturbs_no_other(app, record_call, commits):
    asyncio.run(start_all([record_call.aenqueue("abandoned")]))
    wait_until(lambda: commits.count)
    commits.unblocked.set()
    handle = asyncio.run(record_call.aenqueue("next"))
    assert get_stored_values(app)[handle.id] == "next"


def test_coroutines_enqueue_in_the_order_in_which_they_start(app, record_call):
    record_call.enqueue("first")

    async def produce():
        return await asyncio.gather(*map(record_call.aenqueue, range(50)))

    ids = [handle.id for handle in asyncio.run(produce())]
    assert ids == sorted(ids)


def test_sync_enqueue_on_a_loop_does_not_wait_for_that_loops_own(app, record_call):
    record_call.enqueue("first")

    async def produce():
        tasks = await start_all(map(record_call.aenqueue, ["leading", "following"]))
        record_call.enqueue("blocking")
        await asyncio.gather(*tasks)

    asyncio.run(produce())
    assert sorted(get_stored_values(app).values()) == ["blocking", "first", "following", "leading"]


@pytest.mark.stores("sqlite", "postgres")
def test_cancelling_the_aenqueue_that_others_wait_behind_lets_them_through(app, record_call):
    record_call.enqueue("first")

    async def produce():
        leading, *others = await start_all(map(record_call.aenqueue, range(5)))
        assert leading.cancel()
        return [*await asyncio.gather(*others), await record_call.aenqueue(5)]

    handles = asyncio.run(produce())
    assert [get_stored_values(app)[handle.id] for handle in handles] == [1, 2, 3, 4, 5]


def test_enqueue_that_interrupts_another_in_its_thread_raises(app, record_call, monkeypatch):
    def interrupted(batches):
        with pytest.raises(sendoff.Error, match="signal handler"):
            record_call.enqueue("inner")
        return insert_jobs(batches)

    insert_jobs = app._producer.store.insert_jobs
    monkeypatch.setattr(app._producer.store, "insert_jobs", interrupted)
    record_call.enqueue("outer")
    assert list(get_stored_values(app).values()) == ["outer"]


@pytest.mark.stores("sqlite", "postgres")
def test_enqueue_that_cannot_have_a_thread_raises_and_blocks_no_later_one(
    app, record_call, monkeypatch
):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(sendoff.StoreError, match="No jobs were stored"):
            asyncio.run(record_call.aenqueue("refused"))
    record_call.enqueue("sync")
    asyncio.run(record_call.aenqueue("async"))
    assert list(get_stored_values(app).values()) == ["sync", "async"]


@pytest.mark.stores("postgres")
def test_notice_before_the_result_does_not_block_the_loop(app, record_call, url):
    async def produce(holder):
        [task] = await start_all([record_call.aenqueue("slow")])
        await asyncio.to_thread(wait_until, lambda: holder.execute(waiters).fetchall())
        holder.execute("SELECT pg_advisory_unlock(7)")
        return await task

    waiters = "SELECT 1 FROM pg_locks WHERE objid = 7 AND NOT granted"
    record_call.enqueue("first")
    with psycopg.connect(url, autocommit=True) as holder:
        holder.execute("""
            CREATE FUNCTION chat() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN RAISE NOTICE 'wait'; PERFORM pg_advisory_xact_lock(7); RETURN NULL; END $$;
            CREATE TRIGGER chat AFTER INSERT ON sendoff.jobs EXECUTE FUNCTION chat();
            SELECT pg_advisory_lock(7)""")
        assert asyncio.run(produce(holder)).admission == "accepted"


@pytest.mark.stores("sqlite")
def test_every_caller_in_a_failed_commit_gets_the_error_and_later_ones_succeed(tmp_path, store):
    async def produce():
        return await asyncio.gather(*map(task.aenqueue, range(10)), return_exceptions=True)

    with closing(sendoff.App(f"sqlite:///{tmp_path}/later/jobs.db")) as app:
        task = app.task(lambda value: None, name="task")
        assert {type(result) for result in asyncio.run(produce())} == {sendoff.StoreError}
        (tmp_path / "later").mkdir()
        assert {result.admission for result in asyncio.run(produce())} == {"accepted"}


def test_closed_app_opens_new_connections(app, record_call, calls):
    asyncio.run(record_call.aenqueue(1))
    app.close()
    asyncio.run(record_call.aenqueue(2))
    app.close()
    app.drain()
    assert sorted(calls) == [1, 2]


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("limit", [2**31, 2**53])
def test_large_ids_keep_every_digit(app, url, store, record_call, calls, limit):
    app.cancel(record_call.enqueue("first").id)
    if store == "postgres":
        with psycopg.connect(url) as connection:
            connection.execute("SELECT setval('sendoff.jobs_id_seq', %s)", [limit - 2])
    else:
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), autocommit=True)) as file:
            file.execute("UPDATE sqlite_sequence SET seq = ?", [limit - 2])

    @app.task(keep=60)
    def fail_once() -> int:
        if (job := sendoff.current().id) in calls:
            return job
        calls.append(job)
        raise sendoff.Permanent

    handles = [*app.enqueue_many([fail_once.job()] * 3), fail_once.enqueue(), fail_once.enqueue()]
    ids = list(range(limit - 1, limit + 4))
    app.drain()
    assert [job.id for job in app.jobs(state="dead")] == [handle.id for handle in handles] == ids
    assert [app.retry(job) for job in ids] == [1] * 5
    app.drain()
    assert [handle.result() for handle in handles] == ids
