"""Runs a worker's `Sender` and `Receiver` on a dedicated event loop."""

import asyncio
import threading
from collections.abc import Iterable
from typing import override

from sendoff.attachments.storage import FileStore
from sendoff.bus.queue_receiver import QueueReceiver
from sendoff.bus.receiver import Receiver
from sendoff.bus.reconnecting_loop import ReconnectingLoop
from sendoff.bus.sender import Sender, SenderStore
from sendoff.bus.transport import Transport
from sendoff.runtime.background_service import BackgroundService

START_TIMEOUT = 10.0
START_POLL_INTERVAL = 0.005
STOP_TIMEOUT = 1.0
STOP_POLL_INTERVAL = 0.5
# A drain waits this long for a busy sender, and then runs the jobs that have become due.
SENDER_IDLE_TIMEOUT = 1.0
# A drain stops waiting for a backlog that belongs to another worker, which does not consume it.
RECEIVER_IDLE_TIMEOUT = 30.0


class BusService(BackgroundService):
    """Publishes the outbox of `system` and, if it `receives`, stores its incoming messages.

    It also stores the messages of each of `consumed_queues`.
    """

    def __init__(
        self,
        store: SenderStore,
        transport: Transport,
        system: str,
        worker_id: int,
        *,
        receives: bool,
        files: FileStore | None,
        consumed_queues: Iterable[str] = (),
        max_senders: int = 1,
        history_retention: float = 0,
    ) -> None:
        self._sender = Sender(
            store,
            transport,
            system,
            worker_id,
            files,
            history_retention=history_retention,
            max_senders=max_senders,
        )
        self._receivers = [Receiver(store, transport, system)] if receives else []
        self._receivers += [
            QueueReceiver(store, transport, system, queue, worker_id) for queue in consumed_queues
        ]
        # The receiver starts first, since this system's own messages may need its bindings.
        self._loops: list[ReconnectingLoop] = [*self._receivers, self._sender]
        self._create_event_loop = transport.create_event_loop
        self._started = threading.Event()

    @override
    def run(self, stopped: threading.Event) -> None:
        try:
            asyncio.run(self._run_loops(stopped), loop_factory=self._create_event_loop)
        finally:
            self._stop_loops()
            self._started.set()

    @override
    def notify(self) -> None:
        self._sender.wake()

    @override
    def wait_until_started(self) -> None:
        self._started.wait(START_TIMEOUT)

    @override
    def process_pending(self) -> bool:
        self.wait_until_started()
        initial_count = self._get_received_count()

        def has_received() -> bool:
            return self._get_received_count() != initial_count

        if not self._sender.wait_until_idle(SENDER_IDLE_TIMEOUT, has_received):
            return True
        for receiver in self._receivers:
            receiver.wait_until_idle(RECEIVER_IDLE_TIMEOUT, has_received)
        return has_received()

    def _get_received_count(self) -> int:
        return sum(receiver.received_count for receiver in self._receivers)

    def _stop_loops(self) -> None:
        for loop in self._loops:
            loop.stop()

    async def _run_loops(self, stopped: threading.Event) -> None:
        tasks: list[asyncio.Task[None]] = []

        def is_running() -> bool:
            return not stopped.is_set() and not any(task.done() for task in tasks)

        for loop in self._loops:
            tasks.append(asyncio.create_task(loop.run()))
            while is_running() and not loop.has_attempted_connection:
                await asyncio.sleep(START_POLL_INTERVAL)
        self._started.set()
        while is_running():
            await asyncio.to_thread(stopped.wait, STOP_POLL_INTERVAL)
        self._stop_loops()
        finished_tasks, pending_tasks = await asyncio.wait(tasks, timeout=STOP_TIMEOUT)
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)
        for task in finished_tasks:
            task.result()
