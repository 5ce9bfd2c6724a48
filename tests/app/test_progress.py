"""set_progress and get_progress."""

import asyncio
from fractions import Fraction

import pytest

import sendoff
from sendoff import Progress
from sendoff.core.progress import MAX_MESSAGE_LENGTH
from tests.stores.database import transaction
from tests.support.waiting import wait_until


def test_latest_progress_is_visible_while_the_job_runs(app, latch, monkeypatch):
    store, writes = app._get_store(), []
    write_progress = store.write_progress
    monkeypatch.setattr(store, "write_progress", lambda *args: writes.append(write_progress(*args)))

    @app.task
    def export_rows():
        job = sendoff.current()
        for index in range(20_001):
            job.set_progress(index, total=50_000, message="rows")
        latch.hold()

    handle = export_rows.enqueue()
    assert handle.get_progress() is None
    with app.worker():
        wait_until(lambda: handle.get_progress() == Progress(20_000, 50_000, "rows"))
        assert asyncio.run(handle.aget_progress()) == app.jobs()[0].progress
        latch.open()
    assert handle.get_progress() is None
    assert len(writes) < 200


@pytest.mark.parametrize("error", [None, sendoff.Permanent("failed"), sendoff.RetryIn(600)])
def test_retained_job_keeps_its_final_progress(app, error):
    @app.task(keep=60)
    async def export_rows():
        sendoff.current().set_progress(Fraction(1, 2), 1.0, "\0\ud800'\n" + "x" * 5000)
        if error:
            raise error

    handle = export_rows.enqueue()
    app.drain()
    progress = handle.get_progress()
    assert (progress.completed, progress.total) == (0.5, 1)
    assert progress.message.startswith(r"\x00\ud800'\nxx")
    assert len(progress.message) < MAX_MESSAGE_LENGTH + 20


@pytest.mark.stores("sqlite", "postgres")
def test_job_completed_in_a_transaction_keeps_its_final_progress(app, url):
    @app.task(keep=60)
    def export_rows():
        with transaction(url) as tx:
            sendoff.current().complete(tx=tx)
            tx.commit()
        sendoff.current().set_progress(7)

    handle = export_rows.enqueue()
    app.drain()
    assert handle.get_progress() == Progress(7)


@pytest.mark.stores("memory")
@pytest.mark.parametrize("count", [-1, float("nan"), float("inf"), "3", True, 2**64])
def test_invalid_count_is_refused(app, calls, count):
    @app.task
    def export_rows():
        for arguments in ((count,), (1, count)):
            with pytest.raises(sendoff.ConfigurationError, match="pass a number") as raised:
                sendoff.current().set_progress(*arguments)
            calls.append(str(raised.value).split()[1])

    export_rows.enqueue()
    app.drain()
    assert calls == ["completed", "total"]
