"""An SMTP server on loopback that stores accepted messages and can reject recipients."""

from collections import Counter, defaultdict
from email import message_from_bytes, policy
from email.message import EmailMessage
from typing import Self

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import SMTP, Envelope, Session

from harness.ports import LOOPBACK, find_free_port

TEMPORARY = "451 4.3.0 Try again later"
PERMANENT = "550 5.1.1 No such mailbox"


class SmtpServer:
    """Runs in a thread, inside `with`. Its port is known before that, and refuses connections."""

    def __init__(self) -> None:
        self.host = LOOPBACK
        self.port = find_free_port()
        self.messages: list[EmailMessage] = []
        # The number of RCPT commands for each address, accepted or not.
        self.attempts: Counter[str] = Counter()
        self._rejections: defaultdict[str, list[str]] = defaultdict(list)

    def __enter__(self) -> Self:
        self._controller = Controller(
            self, self.host, self.port, server_hostname="localhost", ready_timeout=60
        )
        self._controller.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._controller.stop()

    def reject_recipient(self, address: str, *replies: str) -> None:
        """Respond to the next RCPT commands for `address` with `replies`, then accept it."""
        self._rejections[address] += replies

    async def handle_RCPT(
        self, server: SMTP, session: Session, envelope: Envelope, address: str, options: list[str]
    ) -> str:
        self.attempts[address] += 1
        if replies := self._rejections[address]:
            return replies.pop(0)
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server: SMTP, session: Session, envelope: Envelope) -> str:
        content = envelope.original_content or b""
        self.messages.append(message_from_bytes(content, policy=policy.default))
        return "250 OK"
