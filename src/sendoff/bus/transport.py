"""The interface of a bus transport. Every failure is a BusError, which the caller retries."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, NamedTuple

from sendoff.bus.transports.http.contract import TraceResponse
from sendoff.core.message import Message
from sendoff.core.prefetch import MAX_PREFETCH_BYTES
from sendoff.core.routing import Binding
from sendoff.errors import ConfigurationError

MAX_PREFETCH_COUNT = 2000


def compute_prefetch_limit(messages: Sequence[Message]) -> int:
    """Return how many messages of the mean size of `messages` a consumer may prefetch."""
    mean_size = 1 + sum(len(message.body) for message in messages) // len(messages)
    return min(max(MAX_PREFETCH_BYTES // mean_size, 2), MAX_PREFETCH_COUNT)


class PublishResult(NamedTuple):
    """The outcome of publishing one message. "refused" is retried, and "impossible" is not."""

    kind: Literal["sent", "unroutable", "refused", "impossible"]
    reason: str = ""
    # For "impossible": an operator can remove the cause, so the key's later messages wait for a
    # re-run. Those in the same batch are neither sent nor reported.
    holds_key: bool = False


SENT = PublishResult("sent")


class Publisher(ABC):
    """An open connection for publishing."""

    @abstractmethod
    async def publish_messages(
        self, messages: Sequence[Message], report: Callable[[int, PublishResult], None]
    ) -> None:
        """Publish `messages` in order, and call `report` with the index and the result of each.

        Once a message is refused, so are the later ones with its order key.
        """

    @abstractmethod
    async def check_connection(self) -> str | None:
        """Return why the bus blocks publishers, if it does. Raises if the connection is lost."""


class Consumer(ABC):
    """An open connection for consuming. Unacknowledged messages stay on the bus, in order.

    Deliveries start at the first call of `receive`.
    """

    # Why the bus refused some of the bindings. The others are in effect.
    binding_errors: Sequence[str] = ()

    @abstractmethod
    async def receive(self, timeout: float) -> list[Message]:
        """Return all unacknowledged messages, waiting up to `timeout` seconds if there is none."""

    @abstractmethod
    async def acknowledge(self, count: int) -> None:
        """Acknowledge the first `count` unacknowledged messages, which the bus then deletes."""

    async def acknowledge_last(self, count: int) -> None:
        """Acknowledge `count` messages without causing more deliveries. The caller then closes."""
        await self.acknowledge(count)

    @abstractmethod
    async def is_empty(self) -> bool:
        """Return whether the bus has no message for this system."""

    async def bind(self, bindings: Sequence[Binding]) -> None:  # noqa: B027
        """Create `bindings`. Called periodically, since a bus can lose bindings silently."""


class Transport(ABC):
    """Opens connections to one bus. The constructor does no I/O."""

    # Appears in logs and errors, so it never contains credentials.
    display_name: str

    def create_event_loop(self) -> asyncio.AbstractEventLoop:
        """Return a new event loop for the thread that runs this transport's connections."""
        return asyncio.new_event_loop()

    def select_queue(self, queue: str) -> Transport:
        """Return a transport whose consumers read the existing `queue`, and never change it."""
        raise ConfigurationError(
            f"consume({queue!r}) needs RabbitMQ, and bus= is a hub: subscribe to an exchange"
        )

    async def trace_events(self, id_or_key: str, sent_ids: list[str]) -> TraceResponse | None:
        """Ask the bus about `id_or_key` and `sent_ids`. Returns None if it cannot be asked."""
        return None

    @abstractmethod
    def open_publisher(self) -> AbstractAsyncContextManager[Publisher]:
        """Open a connection for publishing."""

    @abstractmethod
    def open_consumer(
        self, bindings: Sequence[Binding], prefetch_count: int
    ) -> AbstractAsyncContextManager[Consumer]:
        """Open a consumer with `bindings` that holds up to `prefetch_count` unacked messages.

        It may hold more, if that is necessary to restore the order of redelivered messages.
        """

    @abstractmethod
    async def unbind(self, bindings: Sequence[Binding]) -> None:
        """Remove `bindings` from this system's queue on the bus."""
