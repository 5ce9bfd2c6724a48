"""Faults of processes, servers and connections. Each yields the name of its target."""

import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from random import Random
from typing import Literal

from chaos.injector import Fault, NoTarget
from chaos.processes import ProcessGroup, Program
from chaos.recorder import Recorder
from harness import Proxy
from harness.server import Server

type SignalScope = Literal["all", "leader", "child"]

SHORT_DURATION = (0.2, 3)
LONGER_THAN_LEASE = (15, 17)


def build_process_faults(process_group: ProcessGroup, record: Recorder) -> list[Fault]:
    workers, producers = process_group.workers, process_group.producers
    frozen = partial(freeze_processes, record, workers)
    return [
        Fault("kill a child", 5, partial(send_signal, signal.SIGKILL, workers, "child")),
        Fault("kill a worker", 2, partial(send_signal, signal.SIGKILL, workers, "all")),
        Fault("kill a supervisor", 1, partial(send_signal, signal.SIGKILL, workers, "leader")),
        Fault("terminate a worker", 1, partial(send_signal, signal.SIGTERM, workers, "leader")),
        Fault("kill a producer", 3, partial(send_signal, signal.SIGKILL, producers, "all")),
        Fault("freeze a child", 3, partial(frozen, "child"), SHORT_DURATION),
        Fault("freeze a worker", 3, partial(frozen, "all"), SHORT_DURATION),
        Fault("freeze a supervisor", 1, partial(frozen, "leader"), SHORT_DURATION),
        Fault(
            "freeze a producer",
            1,
            partial(freeze_processes, record, producers, "all"),
            SHORT_DURATION,
        ),
        Fault("freeze a child past its lease", 1, partial(frozen, "child"), LONGER_THAN_LEASE),
        Fault("freeze a worker past its lease", 1.5, partial(frozen, "all"), LONGER_THAN_LEASE),
    ]


def build_server_faults(name: str, server: Server) -> list[Fault]:
    stopped_servers: set[Server] = set()

    @contextmanager
    def stop_server(killed: bool, rng: Random) -> Iterator[str]:
        if server in stopped_servers:
            raise NoTarget
        stopped_servers.add(server)
        server.kill() if killed else server.stop()
        yield name
        server.start()
        stopped_servers.remove(server)

    return [
        Fault(f"kill {name}", 2, partial(stop_server, True), (0, 2)),
        Fault(f"restart {name}", 0.5, partial(stop_server, False), (0, 2)),
    ]


def build_connection_faults(proxies: Mapping[str, Proxy], markers: Sequence[bytes]) -> list[Fault]:
    """Return network faults. Each program has a proxy, and `markers` identify write requests."""

    @contextmanager
    def cut_connections(rng: Random) -> Iterator[str]:
        if not proxies[name := rng.choice(list(proxies))].cut():
            raise NoTarget
        yield name

    @contextmanager
    def silence_connections(rng: Random) -> Iterator[str]:
        if not proxies[name := rng.choice(list(proxies))].silence():
            raise NoTarget
        yield name
        # Simulates the TCP timeout, which the proxy's own acknowledgements prevent.
        proxies[name].cut()

    @contextmanager
    def drop_response(rng: Random) -> Iterator[str]:
        proxies[name := rng.choice(list(proxies))].cut_reply_to(rng.choice(markers))
        yield name

    return [
        Fault("cut connections", 5, cut_connections),
        Fault("silence connections", 2, silence_connections, (1, 20)),
        Fault("lose the reply to a write", 5, drop_response),
    ]


@contextmanager
def send_signal(
    signal_number: signal.Signals, programs: Sequence[Program], scope: SignalScope, rng: Random
) -> Iterator[str]:
    program, processes = _choose_target(
        [program for program in programs if program.exit_status is None], scope, rng
    )
    _signal_processes(processes, signal_number)
    yield program.name


@contextmanager
def freeze_processes(
    record: Recorder, programs: Sequence[Program], scope: SignalScope, rng: Random
) -> Iterator[str]:
    running = [
        program for program in programs if program.exit_status is None and not program.frozen
    ]
    program, processes = _choose_target(running, scope, rng)
    program.frozen = True
    _signal_processes(processes, signal.SIGSTOP)
    yield program.name
    record("resume", processes=processes)
    _signal_processes(processes, signal.SIGCONT)
    program.frozen = False


def _choose_target(
    programs: list[Program], scope: SignalScope, rng: Random
) -> tuple[Program, list[int]]:
    for program in rng.sample(programs, len(programs)):
        children = program.list_children()
        if scope == "all":
            return program, [program.pid, *children]
        if children:
            return program, [program.pid if scope == "leader" else rng.choice(children)]
    raise NoTarget


def _signal_processes(processes: list[int], signal_number: signal.Signals) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process, signal_number)
