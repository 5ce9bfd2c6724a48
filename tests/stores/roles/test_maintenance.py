from concurrent.futures import ThreadPoolExecutor

import pytest

from sendoff.core.job import InsertBatch, JobAttributes
from sendoff.core.message import OUTBOX
from sendoff.core.message_move import MoveMessagesRequest
from sendoff.runtime.operations import run_operation
from sendoff.stores.transactions import adapt_transaction
from tests.stores.database import transaction
from tests.support.waiting import wait_until


def build_batches(*payloads):
    return [InsertBatch(JobAttributes("ship", "ship", attachment_prefix="files"), list(payloads))]


def test_prefix_is_released_once_when_its_last_job_is_deleted(app, backend, append_messages):
    job_ids = append_messages("1", attachment_prefix="files")
    backend.move_messages(MoveMessagesRequest(OUTBOX, job_ids, batches=build_batches("2", "3")))
    for job in app.jobs():
        assert backend.pop_unreferenced_prefixes() == []
        assert backend.find_unreferenced_prefixes(["files", "other"]) == ["other"]
        app.cancel(job.id)
    assert (backend.pop_unreferenced_prefixes(), backend.pop_unreferenced_prefixes()) == (
        ["files"],
        [],
    )


@pytest.mark.stores("sqlite")
def test_finding_unreferenced_prefixes_waits_for_an_open_transaction(backend, url):
    with ThreadPoolExecutor() as executor:
        with transaction(url) as tx:
            adapter = adapt_transaction(tx)
            run_operation(backend.insert_jobs_in_transaction(adapter, build_batches("1"), 0))
            future = executor.submit(backend.find_unreferenced_prefixes, ["files", "other"])
            wait_until(future.running)
        assert future.result() == ["other"]
