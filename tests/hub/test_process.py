"""`sendoff hub serve` as a real process."""

import re
import signal
from contextlib import closing

import httpx
import psycopg
import pytest

from tests.bus.systems import RecordingSubscriber, group_numbers_by_key, publish_numbers
from tests.hub.environment import HubEnvironment, build_event, get_problem_detail, on_both_stores
from tests.support.waiting import wait_until


@pytest.fixture
def hub(store_url):
    with closing(HubEnvironment(store_url, None)) as hub:
        yield hub


def wait_for_address(process):
    return wait_until(lambda: re.search(r" is at (\S+)\n", process.output), timeout=60)[1]


def test_hub_creates_its_store_listens_on_loopback_and_stops_cleanly(project):
    process = project.start_sendoff("hub", "serve", "--port", 0)
    assert (address := wait_for_address(process)).startswith("http://127.0.0.1:")
    assert httpx.get(f"{address}/health/ready", timeout=60).json() == {"status": "ok"}
    process.send_signal(signal.SIGTERM)
    assert (process.wait(60), len(process.output.splitlines())) == (0, 1)
    assert (project.directory / "sendoff.db").exists()


@on_both_stores
def test_killed_hub_loses_nothing_duplicates_nothing_and_preserves_order(
    hub, depot, create_app, project
):
    def start_hub():
        return project.start_sendoff("hub", "serve", "--port", hub.port, "--url", hub.store_url)

    hub.add_route("erp", "offline")
    source, receiver, process = (
        create_app("erp"),
        RecordingSubscriber(create_app("depot")),
        start_hub(),
    )
    publish_numbers(source.exchange("orders"), range(2500), keys=50)
    wait_for_address(process)
    with receiver.app.worker(), source.worker():
        wait_until(lambda: source.messages().sent)
        process.signal_group(signal.SIGKILL)
        process.wait()
        publish_numbers(source.exchange("orders"), range(2500, 2600), keys=50)
        wait_for_address(start_hub())
        receiver.wait_for_bodies(2600)
    assert receiver.group_by_key() == group_numbers_by_key(2600, keys=50)
    assert hub.create_client("offline").consume_events() == list(range(2600))


def test_hub_returns_503_while_its_database_is_down_and_then_recovers(postgres, postgres_url):
    with closing(HubEnvironment(postgres_url, None).start()) as hub:
        hub.add_route("erp", "erp")
        erp, sent = hub.create_client("erp"), build_event(1)
        name = postgres_url.rpartition("/")[2]
        with psycopg.connect(postgres_url.replace(name, "postgres"), autocommit=True) as server:
            server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
            terminate_query = (
                "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = %s"
            )
            server.execute(terminate_query, [name])
            for response in (erp.post("/v1/events", json=sent), erp.get("/health")):
                assert name not in get_problem_detail(response, 503)
                assert response.headers["retry-after"] == "1"
            assert erp.get("/health/live").is_success
            server.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        assert (erp.publish(sent), erp.consume_events()) == (["accepted"], [1])
