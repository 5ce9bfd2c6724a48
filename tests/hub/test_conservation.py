"""No message is lost, duplicated or reordered on any path, while the topology changes.

Each case takes seeded random steps. Afterwards every published message must be, for each
subscriber that should get it, handled, pending, dead-lettered or cancelled, exactly once.
"""

from contextlib import closing, suppress
from functools import partial
from random import Random

import pytest

from sendoff.bus.deduplication import count_duplicates
from tests.hub.conservation_model import Model, Service
from tests.hub.environment import HubEnvironment
from tests.support.waiting import wait_until

ROUND_COUNT = 2
RECEIVER_NAMES = ("depot", "archive")


def build_model(seed, store_urls, get_bus_url):
    publisher, *receivers = (
        Service(name, store_url, get_bus_url(name))
        for name, store_url in zip(("shop", *RECEIVER_NAMES), store_urls, strict=True)
    )
    return closing(Model(Random(seed), publisher, receivers))


def list_separate_stores(directory):
    """The publisher has its own store, and the receivers share one."""
    return [f"sqlite:///{directory}/{name}.db" for name in ("shop", "shared", "shared")]


def take_random_steps(model, *extra_steps):
    """Take each kind of step ROUND_COUNT times. The second receiver starts late."""
    first, second = model.receivers
    model.run_worker(first)
    model.publish_messages()
    model.run_worker(model.publisher)
    steps = list(extra_steps)
    for _ in range(ROUND_COUNT):
        steps += [partial(model.run_worker, model.publisher)] * 2
        for receiver in (first, second):
            changes = (model.add_subscriber, model.rename_subscriber, model.prune_subscribers)
            operations = (model.run_worker, model.retry_dead_jobs)
            steps += [partial(step, receiver) for step in (*changes, *operations)]
    model.random.shuffle(steps)
    for step in steps:
        model.publish_messages()
        step()


def assert_conservation(model, routed_systems=frozenset()):
    """Check the invariants with keys still held, and again once everything has been handled."""

    def deliver_messages():
        for service in (model.publisher, *model.receivers):
            model.run_worker(service)
        return not model.find_violations(routed_systems)

    def handle_everything():
        for receiver in model.receivers:
            model.prune_subscribers(receiver)
            model.retry_dead_jobs(receiver)
        return deliver_messages() and not list_unfinished()

    def list_unfinished():
        stored = [
            delivery for receiver in model.receivers for _, delivery in model.list_stored(receiver)
        ]
        return [delivery for delivery in stored if delivery[:2] in model.patterns]

    for condition in (deliver_messages, handle_everything):
        with suppress(AssertionError):  # The next line shows what is wrong.
            wait_until(condition)
        assert model.find_violations(routed_systems) == []
    assert list_unfinished() == []


@pytest.mark.parametrize(
    ("store_url", "seed"), [("sqlite", 1), ("postgres", 2)], indirect=["store_url"]
)
def test_apps_that_share_a_store(store_url, seed):
    with build_model(seed, [store_url] * 3, lambda name: None) as model:
        take_random_steps(model)
        assert_conservation(model)


@pytest.mark.parametrize("seed", [3])
def test_apps_on_rabbitmq(rabbit, tmp_path, seed):
    with build_model(seed, list_separate_stores(tmp_path), rabbit.get_url) as model:
        take_random_steps(model, model.send_messages_twice)
        assert_conservation(model)
        assert model.receivers[0].app.messages().duplicates == model.count_resent_deliveries() > 0


@pytest.mark.parametrize("seed", [4, 5])
def test_apps_that_move_from_a_shared_store_to_rabbitmq(rabbit, tmp_path, seed):
    def move_to_bus(service):
        service.bus_url = rabbit.get_url(service.name)
        model.deploy(service)

    with build_model(seed, [f"sqlite:///{tmp_path}/shared.db"] * 3, lambda name: None) as model:
        services = (model.publisher, *model.receivers)
        take_random_steps(model, *(partial(move_to_bus, service) for service in services))
        assert_conservation(model)


@pytest.mark.parametrize(("has_broker", "seed"), [(False, 6), (True, 7)])
def test_apps_on_a_hub(request, tmp_path, has_broker, seed):
    broker_url = request.getfixturevalue("rabbit").get_url("hub") if has_broker else None

    def get_bus_url(name):
        return hub.get_url(name) if hub.tokens[name] else broker_url

    with closing(HubEnvironment(f"sqlite:///{tmp_path}/hub.db", None, broker_url)) as hub:
        hub.register_system("archive", amqp=has_broker)
        for name in RECEIVER_NAMES:
            hub.add_route("shop", name)
        hub.start()
        with build_model(seed, list_separate_stores(tmp_path), get_bus_url) as model:
            take_random_steps(model, model.send_messages_twice)
            assert_conservation(model, frozenset(RECEIVER_NAMES))
            resent_count = sum(message.is_resent for message in model.messages)
            assert count_duplicates(hub.store) == resent_count > 0
