"""Each subscriber gets each message once and in its key's order while the topology changes."""

import random
from collections import defaultdict

import pytest

SUBSCRIBERS = ("first", "second", "third")
QUEUES = (*SUBSCRIBERS, "named", "other")
KEYS = "abc"
STEP_COUNT = 40


class Deployment:
    """One App, which is deployed again and again with random options."""

    def __init__(self, app_name, app_factory, generator):
        self.calls = defaultdict(list)
        self._app_name, self._app_factory, self._generator = app_name, app_factory, generator
        self.deploy()

    def deploy(self):
        self.app = self._app_factory(self._app_name)
        self.orders = self.app.exchange("orders", ordered=self._generator.random() < 0.3)
        for name in SUBSCRIBERS:
            self._subscribe(name, self._generator.choice([None, None, "named", "other"]))
        self.app.prune()

    def _subscribe(self, name, queue):
        @self.orders.subscribe(name, "all", name=name, **{"queue": queue} if queue else {})
        def record_call(body: tuple[str, int]) -> None:
            self.calls[name, body[0]].append(body[1])


@pytest.mark.parametrize("seed", range(2))
def test_random_topology_changes_lose_and_reorder_nothing(app, create_app, seed):
    generator = random.Random(seed)
    deployments = [Deployment(name, create_app, generator) for name in ("billing", "shop")]
    expected = defaultdict(list)
    for step in range(STEP_COUNT):
        deployment, key = generator.choice(deployments), generator.choice(KEYS)
        routing_key, queue = generator.choice([*SUBSCRIBERS, "all"]), generator.choice(QUEUES)
        deployment.orders.using(order_key=key).publish(routing_key, (key, step))
        for name in SUBSCRIBERS if routing_key == "all" else [routing_key]:
            expected[name, key].append(step)
        match generator.choice(["deploy", "drain", "drain", "capacity", "ordered"]):
            case "deploy":
                deployment.deploy()
            case "drain":
                deployment.app.drain(queues=[queue])
            case "capacity":
                app._get_store().upsert_queue(queue, {"capacity": generator.choice([1, 2, None])})
            case "ordered":
                app._get_store().upsert_queue(queue, {"ordered": generator.random() < 0.5})
    # The Apps share queues, so one can wait for capacity or an ordered queue that the other holds.
    previous_jobs = None
    while (jobs := app.jobs(limit=1000)) and jobs != previous_jobs:
        previous_jobs = jobs
        for deployment in deployments:
            deployment.app.drain()
    assert jobs == []
    assert [deployment.calls for deployment in deployments] == [expected, expected]
