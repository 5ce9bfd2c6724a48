"""A temporary RabbitMQ cluster on the loopback interface."""

import secrets
import socket
from contextlib import ExitStack
from typing import Self

from harness.ports import LOOPBACK
from harness.processes import wait_until
from harness.programs import find_program
from harness.rabbitmq import INSTALL_HINT, PASSWORD, USER, Membership, RabbitMQ
from harness.server import Command, Server


class PortMapper(Server):
    """Erlang's epmd, through which the nodes find each other. It must outlive each of them."""

    def _prepare(self) -> Command:
        epmd = find_program("erl", install=INSTALL_HINT).parent / "epmd"
        return [epmd, "-address", LOOPBACK, "-port", str(self.port)]

    def _is_ready(self, process_id: int) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0


class RabbitMQCluster:
    """Runs `size` nodes during its `with` block. A quorum queue has a replica on each."""

    def __init__(self, size: int = 3) -> None:
        self._node_names = [f"node{index}@localhost" for index in range(size)]
        self.nodes: list[RabbitMQ] = []

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            port_mapper, cookie = cleanup.enter_context(PortMapper()), secrets.token_hex()
            settings: dict[str, object] = {
                "cluster_formation.peer_discovery_backend": "classic_config"
            }
            for index, name in enumerate(self._node_names, 1):
                settings[f"cluster_formation.classic_config.nodes.{index}"] = name
                node = RabbitMQ(settings, membership=Membership(name, cookie, port_mapper.port))
                self.nodes.append(cleanup.enter_context(node))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def url(self) -> str:
        """Return the AMQP URL with all nodes."""
        hosts = ",".join(f"{LOOPBACK}:{node.port}" for node in self.nodes)
        return f"amqp://{USER}:{PASSWORD}@{hosts}/"

    def find_leader(self, queue: str) -> RabbitMQ:
        """Wait until each node has a running replica of `queue`, and return the leader's node."""
        states: list[str] = []

        def is_replicated() -> bool:
            states[:] = [node.get_replica_state(queue) for node in self.nodes]
            return sorted(states) == ["follower"] * (len(self.nodes) - 1) + ["leader"]

        wait_until(is_replicated, f"a replica of {queue} on each node")
        return self.nodes[states.index("leader")]
