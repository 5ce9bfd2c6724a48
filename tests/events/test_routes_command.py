"""`sendoff routes`."""

import pytest

from tests.cli.conftest import run_cli, shop

__all__ = ["run_cli", "shop"]
pytestmark = pytest.mark.stores("sqlite")

SHOP = """
    import sendoff

    app = sendoff.App()

    @app.exchange("orders").subscribe("order.eu.*", name="ship")
    def ship(number: int) -> None:
        print("shipped", number)
"""


@pytest.fixture
def subscribed(shop, create_app, subscribe_recorder):
    subscribe_recorder(
        shop.exchange("orders"), "ship", "order.eu.*", "old\x1b.#", queue="logistics"
    )
    fraud = create_app("fraud")
    subscribe_recorder(fraud.exchange("orders"), "screen", "order.*.large")
    subscribe_recorder(
        fraud.exchange("logins", type="headers"), "watch", headers={"tries": 3, "zone": "eu"}
    )
    shop.drain()
    fraud.drain()


@pytest.mark.stores("sqlite", "postgres")
def test_routes_are_shown_as_a_tree(subscribed, run_cli):
    assert run_cli("routes").text.splitlines() == [
        "logins (headers)",
        '└── all of {"tries":3,"zone":"eu"} → watch in queue "watch", of fraud',
        "orders (topic)",
        '├── old\\x1b.#     → ship in queue "logistics"',
        '├── order.*.large → screen in queue "screen", of fraud',
        '└── order.eu.*    → ship in queue "logistics"',
    ]


def test_routes_shows_where_a_message_would_go(subscribed, run_cli):
    def list_matching_tasks(options):
        return sorted(route["task"] for route in run_cli(f"routes --json {options}").json["routes"])

    assert list_matching_tasks("--key order.eu.large") == ["screen", "ship"]
    assert list_matching_tasks("--key order.us.large") == ["screen"]
    assert list_matching_tasks("--exchange logins") == ["watch"]
    assert list_matching_tasks("--header tries=3 --header zone=eu") == ["watch"]
    assert list_matching_tasks("""--header 'tries="3"' --header zone=eu""") == []
    assert run_cli("routes --key ''").text == "No subscriber matches.\n"
    assert "did you mean" in run_cli("routes --exchange order").error_line


def test_prune_lists_what_it_removed(subscribed, run_cli, project):
    project.write_file("shop.py", SHOP)
    assert run_cli("routes shop:app --prune").text.splitlines() == [
        "Pruned:",
        "orders (topic)",
        '└── old\\x1b.# → ship in queue "logistics"',
    ]
    assert run_cli("routes shop:app --prune --json").json == {"pruned": []}
    assert len(run_cli("routes --json").json["routes"]) == 3


@pytest.mark.stores("sqlite", "postgres")
def test_worker_process_handles_a_replayed_message(shop, url, run_cli, project):
    shop.exchange("orders").publish("order.eu.small", 7)
    shop.drain()
    assert run_cli("routes").text == "No worker has stored a subscription yet.\n"
    assert run_cli("routes --replay").text == "Replayed 1 message.\n"
    project.use_store(url)
    project.write_file("shop.py", SHOP)
    assert project.run_sendoff("worker", "shop:app", "--drain").stdout == "shipped 7\n"
    assert run_cli("routes --replay --json").json == {"replayed": 0}


@pytest.mark.parametrize(
    ("options", "error_line"),
    [
        ("--prune", "pass MODULE:APP"),
        ("--replay --key a", "are mutually exclusive"),
        ("shop:app --url sqlite:///other.db", "not both"),
        ("--header zone", "has no value"),
        ("--url sqlite:///missing.db", "no Sendoff store"),
    ],
)
def test_invalid_option_is_refused_in_one_line(shop, run_cli, options, error_line):
    assert error_line in run_cli(f"routes {options}").error_line


def test_publisher_on_a_bus_reports_only_local_subscribers(shop, run_cli, project):
    shop.status()
    project.write_file(
        "away.py", "import sendoff\napp = sendoff.App(name='a', bus='amqp://127.0.0.1')"
    )
    assert "No subscriber in this store" in run_cli("routes away:app --key order").text
