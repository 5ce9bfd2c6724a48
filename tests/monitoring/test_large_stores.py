"""The listing and counting code paths of large stores, tested on a moderately sized one."""

from collections import Counter
from contextlib import closing

import pytest
from msgspec.structs import replace

import sendoff
from benchmarks.large_store import BLOCKS, populate_store
from sendoff.bus.status import get_message_status
from sendoff.core.job import JobFilter
from sendoff.monitoring import dead_letters
from sendoff.monitoring.doctor import diagnose
from tests.monitoring.helpers import take_snapshot

JOB_COUNT = 50_000


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def large_app(request, tmp_path_factory):
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path_factory.mktemp('large')}/jobs.db"
    else:
        server = request.getfixturevalue("postgres")
        url = server.create_database()
        request.addfinalizer(lambda: server.drop_database(url))
    populate_store(url, JOB_COUNT)
    with closing(sendoff.App(url)) as app:
        yield app


@pytest.fixture(scope="module")
def blocks():
    """Each job's block, in order of id, with its state as shown."""
    displayed_blocks = [
        block._replace(state="ready") if block.state == "scheduled" and block.due_in < 0 else block
        for block in BLOCKS
    ]
    return [
        block for block in displayed_blocks for _ in range(max(1, int(JOB_COUNT * block.fraction)))
    ]


@pytest.mark.parametrize(
    "job_filter",
    [
        JobFilter(states=("scheduled",)),
        JobFilter(states=("dead",)),
        JobFilter(states=("dead",), heads_only=True),
        JobFilter(states=("ready",), after=15_000),
        JobFilter(states=("waiting",), after=24_000),
        JobFilter(queue="reports", states=("ready",)),
        JobFilter(queue="mail", after=14_001),
        JobFilter(queue="small"),
        JobFilter(task="digest"),
        JobFilter(task="rare"),
        JobFilter(task="nothing"),
    ],
)
def test_jobs_far_into_the_table_are_listed_in_order(large_app, blocks, job_filter):
    expected = [
        id
        for id, block in enumerate(blocks, 1)
        if id > job_filter.after
        and job_filter.queue in (None, block.queue)
        and job_filter.task in (None, block.task)
        and block.state in job_filter.states
        and block.is_head >= job_filter.heads_only
    ]
    jobs = large_app._get_store().list_jobs(replace(job_filter, limit=20))
    assert [job.id for job in jobs] == expected[:20]
    for before in (JOB_COUNT * 2, 40_000):
        newest_filter = replace(job_filter, limit=20, newest_first=True, before=before)
        jobs = large_app._get_store().list_jobs(newest_filter)
        assert [job.id for job in jobs] == [id for id in reversed(expected) if id < before][:20]


@pytest.mark.parametrize("exact_up_to", [1000, 1_000_000])
def test_count_is_exact_or_marked(large_app, blocks, exact_up_to):
    store = large_app._get_store()
    stats = store.get_stats(exact_up_to)
    expected_counts = Counter((block.queue, block.state) for block in blocks)
    queues = {queue.name: queue for queue in stats.build_queue_statuses()}
    for (name, state), jobs in expected_counts.items():
        assert queues[name].estimated or getattr(queues[name], state) == jobs
    assert queues["mail"].estimated == (exact_up_to < JOB_COUNT)
    assert not queues["small"].estimated
    messages = get_message_status(store, stats)
    assert messages.estimated == (exact_up_to < JOB_COUNT)
    assert messages.estimated or messages.waiting == 1000


def test_every_task_is_counted_exactly_up_to_the_limit(large_app, blocks):
    stats = large_app._get_store().get_stats(JOB_COUNT * 2)
    actual_counts = Counter()
    for count in stats.counts:
        assert not (count.estimated or count.apportioned)
        actual_counts[count.queue, count.task, count.state] += count.job_count
    assert actual_counts == Counter((block.queue, block.task, block.state) for block in blocks)
    assert sorted(stats.tasks_by_queue["mail"]) == ["digest", "rare", "send"]


def test_dead_letters_are_grouped_and_held_keys_are_found(large_app):
    groups = dead_letters.group_dead_letters(take_snapshot(large_app))
    assert {(group.example.task, group.job_count, group.estimated) for group in groups} == {
        ("send", 9000, False),
        ("render", 500, False),
        ("index", 1, False),
        ("rare", 1, False),
    }
    first, second = dead_letters.list_held_keys(large_app._get_store(), 2)
    assert (first.head.line, first.waiting_count, second.waiting_count) == (
        "doc:7",
        dead_letters.MAX_WAITING_COUNT,
        0,
    )


def test_sampled_dead_letters_include_the_newest_error(large_app, monkeypatch):
    monkeypatch.setattr(dead_letters, "SAMPLE_SIZE", 1500)
    groups = dead_letters.group_dead_letters(take_snapshot(large_app))
    assert {(group.example.task, round(group.job_count), group.estimated) for group in groups} == {
        ("send", 9000, True),
        ("render", 500, False),
        ("index", 1, False),
        ("rare", 1, True),
    }


def test_doctor_names_a_held_key_that_the_counts_miss(large_app):
    snapshot = take_snapshot(large_app)
    for count in snapshot.stats.counts:
        count.head_count = 0
    [finding] = [item for item in diagnose(snapshot).findings if item.check == "held-keys"]
    assert 'including key "doc:7", in queue "documents"' in finding.evidence
