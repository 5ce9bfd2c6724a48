"""A worker's memory stays bounded while it cannot store large results."""

import pytest

from sendoff.worker import ack_buffer, poller
from tests.support.waiting import wait_until


@pytest.mark.stores("sqlite")
def test_prefetched_jobs_are_released_while_large_results_are_unstored(
    app, latch, calls, monkeypatch
):
    monkeypatch.setattr(ack_buffer, "MAX_UNSTORED_RESULT_BYTES", 4500)
    monkeypatch.setattr(poller, "MAX_BUFFER_AGE", 600)
    monkeypatch.setattr(poller.PrefetchController, "get_claim_size", lambda *_: 50)
    app.queue("default", concurrency=1)
    store = app._producer.store
    ack_and_claim = store.ack_and_claim

    def ack_and_claim_after_latch(request):
        if request.ack_batches:
            latch.hold()
        return ack_and_claim(request)

    @app.task(keep=60)
    def render_page(index: int) -> str:
        calls.append(index)
        return "x" * 1000

    monkeypatch.setattr(store, "ack_and_claim", ack_and_claim_after_latch)
    app.enqueue_many(map(render_page.job, range(50)))
    worker = app._state.create_worker(None, 30, drain=True)
    worker.start()
    try:
        latch.wait_for(1)
        wait_until(
            lambda: (
                not any(
                    executor.buffered_count or executor.running_count
                    for executor in worker._context.executors
                )
            )
        )
        assert calls == [0, 1, 2, 3, 4]
    finally:
        latch.open()
        worker.stopped.result(60)
    assert calls == list(range(50))
