from smtplib import SMTPRecipientsRefused, SMTPResponseException

from django.conf import settings
from django.core.mail import send_mail
from django.tasks import task

from sendoff import Retry
from sendoff.contrib.django import app
from shop.models import Customer

app.queue("mail", capacity=settings.MAIL_CAPACITY, overflow="reject")


def is_temporary(error: Exception) -> bool:
    """SMTP's 5xx replies are permanent. Other errors, such as connection errors, are retried."""
    if isinstance(error, SMTPRecipientsRefused):
        return any(code < 500 for code, _ in error.recipients.values())
    return not isinstance(error, SMTPResponseException) or error.smtp_code < 500


@task(queue_name="mail", retry=Retry(when=is_temporary), timeout=60)
def welcome(customer_id: int) -> None:
    customer = Customer.objects.get(pk=customer_id)
    send_mail("Welcome", "Thank you for signing up.", "shop@example.com", [customer.email])
