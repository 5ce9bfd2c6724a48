"""Sends signed webhooks for many tenants from one queue, with a partition for each tenant.

Set WEBHOOK_ENDPOINTS to JSON such as {"acme": {"url": "...", "secret": "..."}}, and run
`sendoff worker sender:app`.
"""

import hmac
import json
import os
from http import HTTPStatus

import httpx

import sendoff

REQUEST_TIMEOUT = 10
DEFAULT_RETRY_AFTER = 30
MAX_RETRY_AFTER = 3600

app = sendoff.App()
app.queue("webhooks", partition_concurrency=2, partition_rate="50/s")
http_client = httpx.Client(timeout=REQUEST_TIMEOUT)

# Each tenant's URL and signing secret. A real service reads them from its database. They are not
# job arguments, so secrets stay out of the store, and a retry uses the current URL.
ENDPOINTS = json.loads(os.environ["WEBHOOK_ENDPOINTS"])


def send_webhook(tenant: str, event: dict[str, object]) -> None:
    """Store `event` for delivery to `tenant`."""
    deliver.using(partition_key=tenant).enqueue(tenant, json.dumps(event))


def sign_webhook(secret: str, webhook_id: str, body: bytes) -> str:
    """Return the HMAC-SHA256 of `webhook_id` and `body`."""
    return hmac.new(secret.encode(), f"{webhook_id}.".encode() + body, "sha256").hexdigest()


@app.task(name="deliver", queue="webhooks", retry=sendoff.Retry(attempts=20, base=0.5, cap=3600))
def deliver(tenant: str, body: str) -> None:
    endpoint = ENDPOINTS[tenant]
    # The uid is the same in every attempt, so the receiver can discard duplicates.
    webhook_id = sendoff.current().uid
    headers = {
        "Content-Type": "application/json",
        "Webhook-Id": webhook_id,
        "Webhook-Signature": sign_webhook(endpoint["secret"], webhook_id, body.encode()),
    }
    response = http_client.post(endpoint["url"], content=body, headers=headers)
    if response.status_code == HTTPStatus.GONE:
        # The tenant's jobs are kept until an operator resumes the partition.
        app.configure_partition("webhooks", tenant, paused=True)
        raise sendoff.Snooze(0)
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        retry_after = response.headers.get("Retry-After", "")
        delay = int(retry_after) if retry_after.isdecimal() else DEFAULT_RETRY_AFTER
        raise sendoff.Snooze(min(delay, MAX_RETRY_AFTER))
    response.raise_for_status()
