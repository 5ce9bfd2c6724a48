"""Receiving, acknowledging and returning."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from harness.ports import LOOPBACK
from tests.hub.environment import (
    HubEnvironment,
    build_event,
    get_event_data,
    get_problem_detail,
    on_both_stores,
)
from tests.support.waiting import wait_until


def publish_numbers(source, count):
    source.publish(*map(build_event, range(count)))


def count_long_polls(hub):
    return sum(map(len, [*hub.service.delivery._requests_by_queue.values()]))


def start_long_poll(hub, token):
    connection = socket.create_connection((LOOPBACK, hub.port), timeout=60)
    connection.sendall(
        b"POST /v1/queue/receive?wait=60&hold=600 HTTP/1.1\r\nHost: localhost\r\n"
        b"Connection: close\r\nAuthorization: Bearer %s\r\n\r\n" % token.encode()
    )
    return connection


@on_both_stores
def test_unacknowledged_batch_is_redelivered_and_nothing_overtakes_it(erp, depot):
    publish_numbers(erp, 5)
    assert get_event_data(depot.receive(limit=2, hold=600, consumer="a")) == [0, 1]
    assert depot.receive() == {"receipt": None, "events": []}
    assert get_event_data(depot.receive(limit=3, hold=1, consumer="a")) == [0, 1, 2]
    assert depot.consume_events(5) == [0, 1, 2, 3, 4]


@on_both_stores
def test_batch_can_be_returned_whole_or_in_part(erp, depot):
    publish_numbers(erp, 4)
    depot.post("/v1/queue/return", json=depot.receive(hold=600)).raise_for_status()
    batch = depot.receive(hold=600)
    for _ in range(2):
        depot.acknowledge(batch, count=1)
    rest = depot.receive(hold=600)
    assert get_event_data(rest) == [1, 2, 3]
    depot.post("/v1/queue/return", json=rest | {"delay": 600}).raise_for_status()
    assert (depot.consume_events(), depot.get("/v1/queue").json()) == ([], {"waiting": True})
    depot.acknowledge(rest)
    assert depot.get("/v1/queue").json() == {"waiting": False}


@on_both_stores
def test_late_acknowledgement_deletes_only_its_events_and_releases_no_other_lease(erp, depot):
    publish_numbers(erp, 3)
    late = depot.receive(limit=1, hold=1)
    current = depot.receive(wait=30, hold=600)
    depot.acknowledge(late)
    assert (get_event_data(current), depot.consume_events()) == ([0, 1, 2], [])
    depot.acknowledge(current, count=0)
    assert depot.consume_events() == [1, 2]


def test_invalid_parameter_or_receipt_names_its_cause(depot):
    for query in ("limit=0", "limit=1001", "wait=61", "wait=0.5", "hold=0", "hold=٣", "wiat=1"):
        assert query.partition("=")[0] in get_problem_detail(
            depot.post(f"/v1/queue/receive?{query}"), 400
        )
    for body in (
        {},
        {"receipt": "depot:1:"},
        {"receipt": f"depot:1:{'9' * 19}"},
        [],
        {"receipt": 1},
    ):
        assert "receipt" in get_problem_detail(depot.post("/v1/queue/acknowledge", json=body), 400)
    negative = depot.post("/v1/queue/acknowledge", json={"receipt": "depot:1:1", "count": -1})
    assert "count=-1" in get_problem_detail(negative, 400)
    depot.acknowledge(depot.receive())


def test_disconnected_client_holds_no_lease(hub, erp, depot):
    with start_long_poll(hub, depot.token):
        wait_until(lambda: count_long_polls(hub) == 1)
    wait_until(lambda: count_long_polls(hub) == 0)
    erp.publish(build_event(1))
    assert depot.consume_events() == [1]


def test_stopping_ends_long_polls(hub, depot):
    with start_long_poll(hub, depot.token) as poll:
        wait_until(lambda: count_long_polls(hub) == 1)
        hub.stop()
        assert poll.makefile().read().endswith('"events":[]}')


def test_long_poll_gets_nothing_once_its_token_is_revoked(hub, erp, depot):
    with start_long_poll(hub, depot.token) as poll:
        wait_until(lambda: count_long_polls(hub) == 1)
        hub.admin.revoke_token(depot.token)
        erp.publish(build_event(1))
        assert poll.makefile().readline().startswith("HTTP/1.1 401")
    assert hub.create_token_client(hub.admin.add_token("depot")).consume_events() == [1]


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
def test_500_idle_long_polls_need_few_threads_and_connections(hub, erp, store_url):
    names = [f"depot{number}" for number in range(25)]
    for name in names:
        hub.add_route("erp", name)
    initial_thread_count = threading.active_count()
    polls = [start_long_poll(hub, hub.tokens[name]) for name in names * 20]
    wait_until(lambda: count_long_polls(hub) == 500)
    with psycopg.connect(store_url) as database:
        count = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        assert database.execute(count).fetchone()[0] <= 12
    assert threading.active_count() - initial_thread_count <= 10
    with closing(HubEnvironment(store_url, None).start()) as other:
        other.create_token_client(erp.token).publish(build_event())
    wait_until(lambda: count_long_polls(hub) == 475)
    for poll in polls:
        poll.close()


@on_both_stores
def test_two_hubs_on_one_store_give_all_receivers_one_order(hub, depot, store_url):
    sources = ["erp", "shop", "till", "web"]
    for source in sources:
        hub.add_route(source, "depot")
        hub.add_route(source, "archive")
    with closing(HubEnvironment(store_url, None).start()) as other, ThreadPoolExecutor(5) as pool:

        def publish_from_source(index):
            client = (hub, other)[index % 2].create_token_client(hub.tokens[sources[index]])
            for number in range(25):
                client.publish(build_event([index, number]))

        consumed = pool.submit(other.create_token_client(depot.token).consume_events, 100)
        list(pool.map(publish_from_source, range(4)))
        assert consumed.result() == hub.create_client("archive").consume_events()
    assert sorted(consumed.result(), key=lambda data: data[0]) == sorted(consumed.result())
