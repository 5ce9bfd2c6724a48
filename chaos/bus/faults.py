"""Faults of the broker, of senders and receivers, and of their connections."""

import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from random import Random
from subprocess import CalledProcessError

from chaos.faults import (
    SHORT_DURATION,
    build_connection_faults,
    build_server_faults,
    freeze_processes,
    send_signal,
)
from chaos.injector import Fault, NoTarget
from chaos.processes import ProcessGroup
from chaos.recorder import Recorder
from harness import Proxy, RabbitMQ

# Long enough for another worker to acquire the publishing or consuming lease.
LONGER_THAN_BUS_LEASE = (6, 20)


def build_bus_faults(
    process_group: ProcessGroup, record: Recorder, broker: RabbitMQ, proxies: Mapping[str, Proxy]
) -> list[Fault]:
    senders = [worker for worker in process_group.workers if worker.name.startswith("shop")]
    receivers = [worker for worker in process_group.workers if worker not in senders]
    faults = [
        *build_server_faults("RabbitMQ", broker),
        # Every message has this header, so the lost response is a publisher confirm.
        *build_connection_faults(proxies, [b"ce-id"]),
        Fault("block publishers", 1.5, partial(raise_disk_alarm, broker), SHORT_DURATION),
        Fault(
            "kill the producer",
            2,
            partial(send_signal, signal.SIGKILL, process_group.producers, "all"),
        ),
    ]
    for role, programs in ("sender", senders), ("receiver", receivers):
        frozen = partial(freeze_processes, record, programs, "all")
        faults += [
            Fault(f"kill a {role}", 4, partial(send_signal, signal.SIGKILL, programs, "all")),
            Fault(
                f"kill a {role}'s child", 2, partial(send_signal, signal.SIGKILL, programs, "child")
            ),
            Fault(
                f"terminate a {role}", 1, partial(send_signal, signal.SIGTERM, programs, "leader")
            ),
            Fault(f"freeze a {role}", 2, frozen, SHORT_DURATION),
            Fault(f"freeze a {role} for long", 1, frozen, LONGER_THAN_BUS_LEASE),
        ]
    return faults


@contextmanager
def raise_disk_alarm(broker: RabbitMQ, rng: Random) -> Iterator[str]:
    # A stopped broker rejects commands, and a restart clears its alarm.
    with suppress(CalledProcessError), ExitStack() as stack:
        try:
            stack.enter_context(broker.raise_disk_alarm())
        except CalledProcessError:
            raise NoTarget from None
        yield "RabbitMQ"
