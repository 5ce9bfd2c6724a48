"""A burst of slow jobs is shared between workers."""

import pytest


def assert_two_workers_share_ten_jobs(cluster):
    for number in range(2):
        # Running a job of its own shows that a worker has begun to claim.
        cluster.start_worker("--queues", f"default,own-{number}")
        cluster.enqueue("quick", queue=f"own-{number}")
    cluster.wait_until_empty()
    # Long enough for each to see the other, and to fall back to its slowest poll.
    cluster.wait_for_lease_expiry()
    cluster.enqueue("hold", *range(10))
    cluster.wait_for("start", count=12)
    assert len({event.pid for event in cluster.list_events("start")[2:]}) == 2


@pytest.mark.stores("sqlite", "postgres")
def test_two_workers_both_get_some_of_ten_slow_jobs(cluster):
    assert_two_workers_share_ten_jobs(cluster)


@pytest.mark.stores("postgres")
def test_two_workers_that_can_only_poll_both_get_some_of_ten_slow_jobs(cluster):
    cluster.execute(f"ALTER DATABASE {cluster.url.rpartition('/')[2]} SET sendoff.notify = off")
    assert_two_workers_share_ten_jobs(cluster)


@pytest.mark.stores("sqlite")
def test_batch_task_on_the_queue_does_not_make_one_worker_take_all_ten(cluster):
    cluster.add_code("""
        @app.batch(size=500)
        def unused(labels: list[str]): ...
    """)
    assert_two_workers_share_ten_jobs(cluster)
