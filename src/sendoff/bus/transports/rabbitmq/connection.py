"""An AMQP connection that does not reconnect. Its user reconnects and repeats what was lost."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast, override

import aio_pika
from aiormq import Channel
from aiormq.abc import AbstractChannel
from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from aiormq.exceptions import ChannelInvalidStateError, InvalidFrameError
from yarl import URL

from sendoff.bus.transports.rabbitmq.frames import FrameReader
from sendoff.bus.transports.rabbitmq.log_filters import silence_client_logs
from sendoff.core.text import format_exception, get_first_line
from sendoff.errors import BusError, ConfigurationError, Error

CONNECT_TIMEOUT = 5.0
RESPONSE_TIMEOUT = 20.0
CLOSE_TIMEOUT = 0.5
HEARTBEAT_INTERVAL = 5
TLS_OPTIONS = {"cafile", "capath", "cadata", "certfile", "keyfile"}
CONNECTION_LOST_ERROR = "the connection was lost"


def parse_amqp_url(url: str) -> tuple[URL, str]:
    """Return `url` with the default heartbeat, and a display name without its credentials."""
    try:
        parsed = URL(url.strip())
        if not parsed.host or "@" in parsed.raw_path_qs + parsed.raw_fragment:
            raise ValueError
        display_name = f"{parsed.scheme}://{parsed.host_port_subcomponent}{parsed.raw_path}"
    except ValueError, IndexError:
        raise ConfigurationError(
            "the bus's URL cannot be read: write amqp://user:password@host:5672/vhost, "
            "and percent-encode any @ / ? # or % in the password"
        ) from None
    if parsed.scheme == "amqp" and (ignored := TLS_OPTIONS.intersection(parsed.query)):
        raise ConfigurationError(
            f"the bus's URL has {min(ignored)}=, but amqp:// is not encrypted: write amqps://"
        )
    return parsed.with_query({"heartbeat": HEARTBEAT_INTERVAL, **parsed.query}), display_name


class AmqpConnection(TransportFactory):
    """A connection with one message channel. It creates the socket, so that it can abort it.

    The deliveries of a connection that `is_consumer` need `decode_properties`.
    """

    channel: Channel

    def __init__(self, url: URL, *, is_consumer: bool) -> None:
        self.is_opening = False
        self._is_consumer = is_consumer
        self._topology_channel: AbstractChannel | None = None
        self._url = url
        self._client: aio_pika.Connection | None = None
        self._socket: asyncio.WriteTransport | None = None

    async def open(self) -> None:
        """Open a new connection, closing any previous one.

        This is also how to replace a channel that the broker has closed: a client that is busy
        sending can fail that handshake, which corrupts the whole connection.
        """
        self.is_opening = True
        await self.close()
        client = self._client = aio_pika.Connection(self._url)
        client.kwargs["transport_factory"] = self
        try:
            await client.connect(CONNECT_TIMEOUT)
        except InvalidFrameError as error:
            if "Connection.OpenOk" not in str(error):
                raise
            # The client drops the broker's own explanation.
            raise BusError(
                "the broker refused the virtual host: check that it exists and the user may use it"
            ) from None
        async with asyncio.timeout(RESPONSE_TIMEOUT):
            channel = await client.channel(publisher_confirms=True, on_return_raises=True)
            self.channel = cast(Channel, await channel.get_underlay_channel())
        self.is_opening = False

    async def close(self) -> None:
        """Close the connection, and abort its socket after CLOSE_TIMEOUT seconds."""
        client, self._client, self._topology_channel = self._client, None, None
        if client:
            # A broker that blocks publishers does not read, so it would never respond.
            deadline = asyncio.get_running_loop().call_later(CLOSE_TIMEOUT, self._abort_socket)
            await asyncio.gather(client.close(), return_exceptions=True)
            deadline.cancel()
            self._abort_socket()

    def is_blocked(self) -> bool:
        """Return whether the broker has blocked this connection because of a resource alarm."""
        # The client has no flag for this, only a call that waits while the connection is blocked.
        ready = asyncio.create_task(self.channel.connection.ready(), eager_start=True)
        return ready.cancel()

    @asynccontextmanager
    async def borrow_channel(self) -> AsyncIterator[AbstractChannel]:
        """Yield a channel for one request that the broker may refuse, which closes the channel."""
        channel, self._topology_channel = self._topology_channel, None
        if not channel or channel.is_closed:
            async with asyncio.timeout(RESPONSE_TIMEOUT):
                channel = await self.channel.connection.channel(publisher_confirms=False)
        yield channel
        self._topology_channel = channel

    @override
    async def create(
        self, url: URL, **options: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        factory = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, writer = await factory.create(url, **options)
        self._socket = writer.transport
        if self._is_consumer:
            reader = cast(asyncio.StreamReader, FrameReader(reader))
        return reader, writer

    def _abort_socket(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            socket.abort()


@asynccontextmanager
async def open_connection(
    url: URL, name: str, *, is_consumer: bool = False
) -> AsyncIterator[AmqpConnection]:
    """Yield a connection called `name`. The client's exceptions are converted to BusError."""
    silence_client_logs()
    connection = AmqpConnection(url.update_query(name=name), is_consumer=is_consumer)
    try:
        await connection.open()
        yield connection
    except Error:
        raise
    except (Exception, asyncio.CancelledError) as error:
        # The client also signals a lost connection by cancelling the tasks that wait on it.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise BusError(format_amqp_error(error)) from None
    finally:
        await connection.close()


def format_amqp_error(error: BaseException) -> str:
    """Return one line that describes an exception of the client library."""
    if isinstance(error, TimeoutError):
        return "the broker did not respond within the timeout"
    if isinstance(error, asyncio.CancelledError | ChannelInvalidStateError):
        return CONNECTION_LOST_ERROR
    return get_first_line(format_exception(error))
