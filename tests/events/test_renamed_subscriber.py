"""The remedies that `why` and `doctor` give for a renamed or removed subscriber work."""

import re

import pytest

from sendoff.cli.loading import load_app
from tests.cli.conftest import run_cli, shop
from tests.monitoring.helpers import (
    list_checks,
    running_worker,
    wait_for_explanation,
    wait_for_finding,
)

__all__ = ["run_cli", "shop"]
pytestmark = pytest.mark.stores("sqlite", "postgres")

NEW_VERSION = """
    import sendoff

    app = sendoff.App(name="shop")

    @app.exchange("orders").subscribe("#", name="new")
    def handle_order(number: int) -> None:
        print("handled", number)
"""


@pytest.mark.parametrize(
    ("option", "expected"), [("--rename", ["1", "2"]), ("--task", ["2"])], ids=["rename", "cancel"]
)
def test_remedy_unblocks_later_messages(
    shop, url, run_cli, project, create_app, subscribe_recorder, option, expected
):
    old_app = create_app("shop")
    subscribe_recorder(old_app.exchange("orders"), "old", "#")
    old_app.exchange("orders").using(order_key="a").publish("key", 1)
    old_app.drain(queues=["none"])
    project.use_store(url)
    project.write_file("shop.py", NEW_VERSION)
    run_cli("routes shop:app --prune")
    shop.exchange("orders").using(order_key="a").publish("key", 2)
    new_app = load_app("shop:app")
    new_app.drain()
    first, second = shop.jobs()
    remedy = wait_for_finding(shop, "missing-subscriber").remedy
    assert "unserved-subscription" in list_checks(shop)
    assert f"behind job {first.id} on key a" in (
        explanation := wait_for_explanation(shop, second, "behind-job")
    )

    (command,) = [text for text in re.findall("`sendoff (.*?)`", remedy) if option in text]
    assert command in explanation
    assert "may be handled under both names" in explanation
    run_cli(command.replace("MODULE:APP", "shop:app").replace("NEW_NAME", "new"))
    output = project.run_python("-c", "import shop; shop.app.drain()").stdout
    assert re.findall(r"handled (\d)", output) == expected


@pytest.mark.stores("sqlite")
def test_subscriber_that_is_not_pruned_yet_is_reported_once_its_app_has_a_worker(
    create_app, subscribe_recorder
):
    old_app, new_app = create_app("shop"), create_app("shop")
    subscribe_recorder(old_app.exchange("orders"), "old", "#")
    subscribe_recorder(new_app.exchange("orders"), "new", "#")
    old_app.exchange("orders").publish("key", 1)
    with running_worker(new_app):
        assert "--rename old NEW_NAME" in wait_for_finding(new_app, "missing-subscriber").remedy
        assert "unserved-queue" not in list_checks(new_app)


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("order_key", [None, "a"])
def test_doctor_names_the_full_queue(app, orders, subscribe_recorder, order_key):
    subscribe_recorder(orders, "slow", "#")
    subscribe_recorder(orders, "other", "other")
    app.queue("slow", capacity=1)
    orders.using(order_key=order_key).publish_many([("key", 1), ("key", 2)])
    app.drain(queues=["none"])
    assert 'Queue "slow" is full' in wait_for_finding(app, "subscriber-full").evidence
