"""Events that a receiver never acknowledges, and what an operator can do about them."""

from time import time

import pytest

from sendoff.bus.deduplication import count_duplicates
from sendoff.core.job import JobFilter
from sendoff.monitoring.doctor import diagnose
from sendoff.monitoring.snapshot import StoreSnapshot
from tests.bus.systems import RecordingSubscriber
from tests.hub.environment import build_event, get_event_data, get_problem_detail, on_both_stores

MAX_ATTEMPTS = 10


def list_dead_jobs(hub):
    return hub.store.list_jobs(JobFilter(states=("dead",)))


def return_batch(receiver, batch):
    receiver.post("/v1/queue/return", json=batch).raise_for_status()
    return 0


def acknowledge_prefix(receiver, batch):
    count = get_event_data(batch).index("bad")
    receiver.acknowledge(batch, count=count)
    return count


def abandon_batch(receiver, batch):
    """The receiver crashes, and restarts under the same consumer name."""
    return 0


def consume_queue(receiver, fail_batch=return_batch, limit=100):
    """Return the acknowledged data. `fail_batch` gets each batch that contains "bad"."""
    acknowledged = []
    while data := get_event_data(batch := receiver.receive(limit=limit, hold=600, consumer="one")):
        if "bad" in data:
            acknowledged += data[: fail_batch(receiver, batch)]
        else:
            receiver.acknowledge(batch)
            acknowledged += data
    return acknowledged


def publish_keyed(source, *pairs):
    source.publish(*(build_event(data, partitionkey=key) for key, data in pairs))


@on_both_stores
@pytest.mark.parametrize(
    ("fail_batch", "limit"),
    [(return_batch, 1), (return_batch, 100), (acknowledge_prefix, 100), (abandon_batch, 3)],
)
def test_failing_event_is_dead_lettered_and_only_its_key_waits(hub, erp, depot, fail_batch, limit):
    publish_keyed(erp, ("a", "a1"), ("b", "b1"), ("a", "bad"), ("a", "a3"), ("b", "b2"), (None, 0))
    assert consume_queue(depot, fail_batch, limit) == ["a1", "b1", "b2", 0]
    [dead] = list_dead_jobs(hub)
    assert (dead.attempts, dead.order_key, dead.holds_key) == (MAX_ATTEMPTS, "a", True)
    publish_keyed(erp, ("a", "a4"), ("b", "b3"))
    assert depot.consume_events() == ["b3"]
    assert depot.get("/v1/queue").json() == {"waiting": False}


@on_both_stores
@pytest.mark.parametrize(
    ("command", "expected"), [("retry", ["bad", 2, 3]), ("purge", [2, 3])], ids=["retry", "purge"]
)
def test_retry_and_purge_release_the_key_in_order(hub, erp, depot, run_cli, command, expected):
    publish_keyed(erp, ("a", "bad"), ("a", 2))
    assert consume_queue(depot) == []
    publish_keyed(erp, ("a", 3))
    [dead], url = list_dead_jobs(hub), hub.store_url
    assert "Unacknowledged" in run_cli("jobs --state dead --url", url).text
    assert f"sendoff retry {dead.id}" in run_cli("why", dead.id + 1, "--url", url).text
    assert "sendoff retry --queue sendoff:hub:depot" in run_cli("doctor --url", url).out
    assert run_cli(command, dead.id, "--url", url).status == 0
    assert depot.consume_events() == expected


def test_event_without_a_key_holds_no_other_event(hub, erp, depot):
    erp.publish(build_event("bad"), build_event(2))
    assert consume_queue(depot) == [2]
    hub.store.retry_jobs(JobFilter(states=("dead",)))
    assert depot.consume_events() == ["bad"]


def test_receiver_chooses_its_max_attempts(hub, erp, depot):
    erp.publish(build_event(1), build_event("bad"), build_event(3))
    depot.headers["sendoff-max-attempts"] = "0"
    for _ in range(MAX_ATTEMPTS + 1):
        return_batch(depot, batch := depot.receive())
    assert get_event_data(batch) == [1, "bad", 3]
    depot.headers["sendoff-max-attempts"] = "1"
    assert (consume_queue(depot), list_dead_jobs(hub)[0].attempts) == ([1, 3], 1)
    depot.headers["sendoff-max-attempts"] = "-1"
    assert "sendoff-max-attempts" in get_problem_detail(depot.post("/v1/queue/receive"), 400)


def test_app_that_cannot_store_an_event_uses_no_attempts(hub, erp, depot, create_app):
    reference = erp.post("/v1/attachments", content=b"file").json()
    erp.publish(build_event(1, attachments={"a": reference}))
    assert RecordingSubscriber(create_app("depot", files=None)).drain_bodies() == []
    assert [job.attempts for job in hub.store.list_jobs(JobFilter())] == [0]


def test_removed_system_leaves_no_dead_letter_for_a_later_system_of_the_same_name(hub, erp, depot):
    publish_keyed(erp, ("a", "bad"), ("a", 2))
    consume_queue(depot)
    hub.admin.remove_system("depot", discard=True)
    assert hub.store.list_jobs(JobFilter()) == []


@on_both_stores
def test_duplicate_is_counted_and_a_reused_id_is_dead_lettered(hub, erp, depot, run_cli):
    first, second = build_event(1, id="7"), build_event(2, id="7", subject="kept")
    assert erp.publish(first, first) == ["accepted", "duplicate"]
    [result] = erp.post("/v1/events", json=second).json()["results"]
    assert (result["status"], "dead-lettered" in result["detail"]) == ("duplicate", True)
    assert erp.publish(second) == ["duplicate"]
    assert (depot.consume_events(), count_duplicates(hub.store)) == ([1], 2)
    assert "--task sendoff:id-conflict" in run_cli("doctor --url", hub.store_url).out
    [dead] = list_dead_jobs(hub)
    assert run_cli("retry", dead.id, "--url", hub.store_url).status == 0
    [delivered] = depot.receive(wait=30)["events"]
    assert (delivered["data"], delivered["subject"]) == (2, "kept")


def test_doctor_names_a_receiver_that_has_stopped_receiving(hub, erp, depot):
    def list_findings():
        return [
            (finding.check, finding.evidence)
            for finding in diagnose(StoreSnapshot(hub.store)).findings
        ]

    erp.publish(build_event(1))
    assert list_findings() == []
    hub.store.clock = lambda: time() + 7200
    [(check, evidence)] = list_findings()
    assert (check, '"depot"' in evidence) == ("hub-backlog", True)
