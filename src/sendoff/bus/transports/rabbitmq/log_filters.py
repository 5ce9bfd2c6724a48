"""Suppresses the client library's logs for Sendoff's connections, and for no others.

The library logs every connection attempt, whereas Sendoff logs each change of state once.
"""

import logging
from contextvars import ContextVar

_is_silenced = ContextVar("is_silenced", default=False)


def silence_client_logs() -> None:
    """Suppress the logs of the current task, and of the connections that it opens."""
    _is_silenced.set(True)


for _name in ("aiormq.connection", "aiormq.channel", "aio_pika.connection"):
    logging.getLogger(_name).addFilter(lambda _: not _is_silenced.get())
# asyncio logs this for each message that the client writes to a connection that was just lost.
logging.getLogger("asyncio").addFilter(
    lambda record: not (_is_silenced.get() and record.msg == "socket.send() raised exception.")
)
