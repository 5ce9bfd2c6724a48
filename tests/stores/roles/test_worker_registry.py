from sendoff.core.claim import Deregistration


def get_heartbeat_counts(workers):
    return {worker.name: worker.heartbeat_count for worker in workers}


def test_heartbeat_counts_only_for_the_listed_workers(backend):
    backend.register_worker(1, "first")
    backend.register_worker(2, "second")
    assert get_heartbeat_counts(backend.list_workers()) == {"first": 0, "second": 0}
    assert get_heartbeat_counts(backend.send_heartbeat([1, 99])) == {"first": 1, "second": 0}
    assert get_heartbeat_counts(backend.list_workers()) == {"first": 1, "second": 0}


def test_worker_that_sent_another_heartbeat_is_not_deregistered(backend):
    backend.register_worker(1, "first")
    backend.send_heartbeat([1])
    assert not backend.deregister_worker(Deregistration(1, crashed=True, heartbeat_count=0))
    assert backend.deregister_worker(Deregistration(1, crashed=True, heartbeat_count=1))
    assert backend.send_heartbeat([1]) == []


def test_deregistration_releases_the_leases_of_the_worker(backend):
    backend.register_worker(1, "first")
    backend.acquire_lease("outbox", 1, 60)
    backend.deregister_worker(Deregistration(1, crashed=False))
    assert backend.acquire_lease("outbox", 2, 60)
