from contextlib import closing

from tests.hub.environment import HubClient, HubEnvironment, build_event
from tests.move.shop import move


def test_hub_keeps_its_tokens_queues_and_deduplication(create_url, tmp_path):
    urls, events = (create_url("sqlite"), create_url("postgres")), [*map(build_event, range(3))]
    with closing(HubEnvironment(urls[0], tmp_path / "files")) as hub:
        hub.start().add_route("erp", "depot")
        erp, depot = hub.create_client("erp"), hub.create_client("depot")
        erp.publish(*events[:2])
        assert depot.receive()["events"]
    move(*urls)
    with (
        closing(HubEnvironment(urls[1], tmp_path / "files").start()) as hub,
        HubClient(hub.address, erp.token) as erp,
        HubClient(hub.address, depot.token) as depot,
    ):
        assert erp.publish(*events) == ["duplicate", "duplicate", "accepted"]
        assert depot.consume_events(3) == [0, 1, 2]
