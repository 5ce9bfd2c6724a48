"""A handler that ignores cancel(interrupt=True) is stopped as at a timeout."""

import pytest

from sendoff.app import cancellation
from tests.supervisor.cluster import is_alive


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("task", ["hold_thread", "run_program", "hold_gil"])
def test_cancelled_job_has_stopped_when_its_key_continues(cluster, task, monkeypatch):
    monkeypatch.setattr(cancellation, "RESPONSE_TIMEOUT", 0)
    with cluster.block_gil_holders():
        [handle] = cluster.enqueue(task, order_key="key")
        cluster.enqueue("quick", order_key="key")
        cluster.start_worker("--grace", 0.2)
        first = cluster.wait_for("start", task)
        assert handle.cancel(interrupt=True)
        cluster.wait_for("start", "quick")
        assert not is_alive(first.pid)
        cluster.wait_until_empty()
    assert (cluster.list_labels("start"), handle.get_state()) == ([task, "quick"], "cancelled")
