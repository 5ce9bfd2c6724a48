"""The catalog's jobs. This module needs neither the settings nor an App."""

import hmac
import json
from contextvars import ContextVar
from itertools import batched

import httpx
from pydantic import BaseModel, Field
from sqlalchemy import delete, func, select

import sendoff

from .database import Product, SearchTerm, Sessions
from .settings import Tenant

CHUNK_SIZE = 100

request_id: ContextVar[str] = ContextVar("request_id", default="none")

registry = sendoff.TaskRegistry()
registry.propagate_context(request_id)
# A tenant with a slow endpoint or a large import delays no other.
registry.queue("webhooks", partition_concurrency=2, partition_rate="20/s")
registry.queue("imports", partition_concurrency=1)


class Row(BaseModel):
    sku: str = Field(min_length=1, max_length=50, pattern=r"^[\w.-]+$")
    name: str = Field(max_length=200, pattern=r"^[^\x00]*$")


def get_sessions() -> Sessions:
    sessions: Sessions = sendoff.current().resources["sessions"]
    return sessions


@registry.task(name="webhooks.deliver", queue="webhooks", timeout=30)
async def deliver_webhook(tenant: str, body: str) -> None:
    job = sendoff.current()
    endpoint: Tenant = job.resources["tenants"][tenant]
    client: httpx.AsyncClient = job.resources["http_client"]
    secret = endpoint.webhook_secret.get_secret_value().encode()
    headers = {
        "Content-Type": "application/json",
        "Request-Id": request_id.get(),
        # The same in every attempt, so that the receiver can discard duplicates.
        "Webhook-Id": job.uid,
        "Webhook-Signature": hmac.new(secret, f"{job.uid}.{body}".encode(), "sha256").hexdigest(),
    }
    response = await client.post(endpoint.webhook_url, content=body, headers=headers)
    response.raise_for_status()


@registry.workflow(name="products.import")
def import_products(workflow: sendoff.Workflow, tenant: str, rows: list[Row]) -> int:
    """The number of finished chunks is the workflow's progress."""
    task = import_chunk.using(partition_key=tenant)
    jobs = (task.job(tenant, list(chunk)) for chunk in batched(rows, CHUNK_SIZE, strict=False))
    row_count = sum(workflow.run_jobs("chunks", jobs))
    workflow.run_step("notify", notify_tenant, tenant, row_count)
    return row_count


def notify_tenant(tenant: str, row_count: int) -> None:
    # The import does not wait for the delivery. The key makes a repeated step harmless.
    task = deliver_webhook.using(partition_key=tenant, idempotency_key=sendoff.current().uid)
    task.enqueue(tenant, json.dumps({"imported": row_count}))


@registry.task(name="products.import_chunk", queue="imports")
async def import_chunk(tenant: str, rows: list[Row]) -> int:
    async with get_sessions().begin() as session:
        for row in rows:
            await session.merge(Product(tenant=tenant, sku=row.sku, name=row.name))
        # All chunks of an import, and any other changes, cause one rebuild.
        await rebuild_index.using(
            tx=session, debounce_key=tenant, debounce_delay=2, debounce_max_delay=60
        ).aenqueue(tenant)
    return len(rows)


@registry.task(name="search.rebuild_index")
async def rebuild_index(tenant: str) -> None:
    async with get_sessions().begin() as session:
        await session.execute(delete(SearchTerm).filter_by(tenant=tenant))
        for product in await session.scalars(select(Product).filter_by(tenant=tenant)):
            terms = set(product.name.lower().split())
            session.add_all(SearchTerm(tenant=tenant, term=term, sku=product.sku) for term in terms)


@registry.task(name="reports.send")
async def send_report(tenant: str) -> None:
    async with get_sessions().begin() as session:
        count = await session.scalar(select(func.count()).where(Product.tenant == tenant))
        body = json.dumps({"products": count})
        await deliver_webhook.using(tx=session, partition_key=tenant).aenqueue(tenant, body)
        await sendoff.current().acomplete(tx=session)
