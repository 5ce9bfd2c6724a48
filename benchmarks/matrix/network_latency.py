"""Job workloads with 1 ms of network latency between the application and PostgreSQL."""

import multiprocessing
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

from benchmarks.matrix.job_workloads import JOB_WORKLOADS
from benchmarks.workloads import Metrics
from harness.ports import LOOPBACK, replace_port

ROUND_TRIP = 0.001


def _forward(source: socket.socket, target: socket.socket, delay: float) -> None:
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    with suppress(OSError):
        while data := source.recv(1 << 22):
            if delay:
                time.sleep(delay)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def _serve(listener: socket.socket, port: int) -> None:
    while True:
        client, _ = listener.accept()
        server = socket.create_connection((LOOPBACK, port))
        for forward_arguments in (client, server, ROUND_TRIP), (server, client, 0):
            threading.Thread(target=_forward, args=forward_arguments, daemon=True).start()


def measure(workload: Callable[[str, float], Metrics], url: str, scale: float) -> Metrics:
    if not url.startswith("postgresql"):
        return {}
    with socket.create_server((LOOPBACK, 0)) as listener:
        arguments = (listener, urlsplit(url).port)
        proxy = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        proxy.start()
        try:
            return workload(replace_port(url, listener.getsockname()[1]), scale)
        finally:
            proxy.kill()
            proxy.join()


NETWORK_LATENCY_CASES = {
    f"{name}, 1 ms network latency": partial(measure, JOB_WORKLOADS[name])
    for name in ("100 B, async handler", "1,000 order keys", "global_concurrency of 20")
}
