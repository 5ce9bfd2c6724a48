import asyncio
import os
from email.message import EmailMessage
from smtplib import SMTP, SMTPDataError, SMTPRecipientsRefused, SMTPSenderRefused

import sendoff

from .database import URL, Customer, sessions

SMTP_HOST = os.environ.get("SMTP_HOST", "127.0.0.1")
SMTP_PORT = int(os.environ.get("SMTP_PORT", "1025"))

app = sendoff.App(URL)
app.queue("mail", capacity=int(os.environ.get("MAIL_CAPACITY", "1000")), overflow="reject")


def is_temporary(error: Exception) -> bool:
    """Only a 5xx reply to this email is permanent. Connection errors are retried."""
    match error:
        case SMTPRecipientsRefused(recipients=replies):
            return all(code < 500 for code, _ in replies.values())
        case SMTPSenderRefused(smtp_code=code) | SMTPDataError(smtp_code=code):
            return code < 500
        case _:
            return True


@app.task(name="welcome", queue="mail", retry=sendoff.Retry(when=is_temporary), timeout=60)
async def welcome(customer_id: int) -> None:
    async with sessions() as session:
        customer = await session.get_one(Customer, customer_id)
    message = EmailMessage()
    message["From"], message["To"] = "shop@example.com", customer.email
    message["Subject"] = "Welcome"
    message.set_content("Thank you for signing up.")
    await asyncio.to_thread(send_email, message)


def send_email(message: EmailMessage) -> None:
    with SMTP(SMTP_HOST, SMTP_PORT, local_hostname="localhost", timeout=10) as smtp:
        smtp.send_message(message)
