from concurrent.futures import ThreadPoolExecutor


def test_lease_is_exclusive_until_it_expires(backend, clock):
    assert backend.acquire_lease("rollup", 1, 10)
    assert not backend.acquire_lease("rollup", 2, 10)
    assert backend.acquire_lease("other", 2, 10)
    clock.advance(11)
    assert backend.acquire_lease("rollup", 2, 10)
    assert not backend.acquire_lease("rollup", 1, 10)


def test_holder_can_renew_its_lease(backend, clock):
    backend.acquire_lease("rollup", 1, 10)
    clock.advance(8)
    assert backend.acquire_lease("rollup", 1, 10)
    clock.advance(8)
    assert not backend.acquire_lease("rollup", 2, 10)


def test_only_the_holder_can_release_a_lease(backend):
    backend.acquire_lease("rollup", 1, 10)
    backend.release_lease("rollup", 2)
    assert not backend.acquire_lease("rollup", 2, 10)
    backend.release_lease("rollup", 1)
    assert backend.acquire_lease("rollup", 2, 10)


def test_one_of_several_concurrent_holders_acquires_a_lease(backend):
    with ThreadPoolExecutor(6) as executor:
        assert sum(executor.map(backend.acquire_lease, ["rollup"] * 6, range(6), [10] * 6)) == 1
