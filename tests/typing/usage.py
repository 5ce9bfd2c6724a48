"""Type-checked and never run. mypy and Pyright report each `ignore` that suppresses no error."""

from collections.abc import AsyncIterator, Iterator
from contextvars import Context, ContextVar
from datetime import timedelta
from typing import assert_type
from uuid import UUID, uuid4

import sendoff
from sendoff.testing import Sandbox

app = sendoff.App("memory://")
user = uuid4()


@app.task
def confirm_user(user: UUID, *, locale: str = "en") -> None: ...


@app.task(queue="mail", retry=sendoff.Retry(attempts=8), timeout=timedelta(seconds=30), keep=60)
async def count_attempts(user: UUID) -> int:
    return sendoff.current().attempt


@app.batch(size=500)
def record_hits(hits: list[str]) -> None: ...


orders = app.exchange("orders")


@orders.subscribe("order.*")
def ship_order(order: UUID) -> None: ...


async def make_valid_calls() -> None:
    confirm_user(user, locale="de")
    assert_type(await count_attempts(user), int)
    assert_type(confirm_user.enqueue(user, locale="de"), sendoff.Handle[None])
    assert_type(count_attempts.enqueue(user).result(timeout=1), int)
    assert_type(await (await count_attempts.using(delay=1).aenqueue(user)).aresult(), int)
    assert_type(app.enqueue_many(count_attempts.job(user) for _ in "ab"), list[sendoff.Handle[int]])
    await app.aenqueue_many(
        [confirm_user.job(user), count_attempts.job(user), record_hits.job("hit")]
    )
    app.enqueue_many([confirm_user.job(user), count_attempts.using(priority=1).job(user)])
    app.cron("@daily", count_attempts.job(user))
    record_hits(["hit"])
    with app.worker():
        app.drain()
    async with app.worker():
        await app.adrain()
    confirm_user.using(debounce_key="a", debounce_delay=5, debounce_max_delay=60).enqueue(user)
    orders.using(order_key="a").publish("order.new", user)
    ship_order(user)
    with Sandbox(app) as sandbox:
        assert_type(sandbox.enqueued(confirm_user)[0].task, str)
        assert_type(await sandbox.aadvance(timedelta(hours=1)), int)


async def pass_invalid_arguments() -> None:
    confirm_user("ada")  # type: ignore[arg-type]
    confirm_user.enqueue("ada")  # type: ignore[arg-type]
    confirm_user.enqueue()  # type: ignore[call-arg]
    confirm_user.enqueue(user, language="de")  # type: ignore[call-arg]
    confirm_user.job(user, locale=1)  # type: ignore[arg-type]
    confirm_user.using(delay=1).enqueue("ada")  # type: ignore[arg-type]
    confirm_user.using(delay=1).using(priority=1).job("ada")  # type: ignore[arg-type]
    await count_attempts.aenqueue("ada")  # type: ignore[arg-type]
    await count_attempts.using(queue="other").aenqueue(user, user)  # type: ignore[call-arg]
    count_attempts.aenqueue(user)  # type: ignore[unused-coroutine]
    record_hits.enqueue(["hit"])  # type: ignore[arg-type]
    record_hits.using(delay=1).job(1)  # type: ignore[arg-type]
    app.enqueue_many(confirm_user.job(user))  # type: ignore[arg-type]
    ship_order("ada")  # type: ignore[arg-type]
    orders.publish(7, user)  # type: ignore[call-overload]


@confirm_user.on_failure(queue="alerts")
@app.on_failure(queue="alerts")
async def report_failure(failed: sendoff.FailedJob) -> str:
    return failed.reason


def pass_invalid_options() -> None:
    app.on_failure(confirm_user.handle)  # type: ignore[type-var]
    app.cancel(partition="acme", interrupt=True)  # type: ignore[call-arg]
    confirm_user.using(dealy=1)  # type: ignore[call-arg]
    confirm_user.using(delay="5m")  # type: ignore[arg-type]
    app.task(retry=3)  # type: ignore[call-overload]
    confirm_user.using(partition_key=7)  # type: ignore[arg-type]
    app.queue("mail", partition_concurrency=2, partition_rate=10)  # type: ignore[arg-type]
    app.configure_partition("mail", "acme", paused=True, concurrency="2")  # type: ignore[arg-type]
    app.queue("mail", overflow="drop")  # type: ignore[arg-type]
    orders.using(queue="other")  # type: ignore[call-arg]
    orders.using(debounce_key="a")  # type: ignore[call-arg]
    confirm_user.using(debounce_key=7)  # type: ignore[arg-type]
    Sandbox(app).advance("1h")  # type: ignore[arg-type]


registry = sendoff.TaskRegistry()
request_id: ContextVar[str] = ContextVar("request_id")


@registry.task(name="invoices.send", aliases=["billing.send"], dedicated_process=True, keep=60)
def send_invoice(account_id: int) -> str:
    assert_type(sendoff.current().item_contexts, list[Context])
    return str(sendoff.current().resources["client"])


@registry.worker_lifespan
async def open_client() -> AsyncIterator[dict[str, object]]:
    yield {"client": object()}


@app.worker_lifespan
def set_up_library() -> Iterator[None]:
    yield


@app.around_job
async def open_session(job: sendoff.CurrentJob) -> AsyncIterator[None]:
    yield


def yield_bare_resource() -> Iterator[int]:
    yield 7


async def structure_an_application() -> None:
    app.include_registry(registry)
    app.configure(url="memory://", password_provider=lambda: "password")
    app.propagate_context(request_id, structlog=False)
    assert_type(send_invoice.enqueue(7).result(), str)
    (await app.aenqueue_by_name("invoices.send", {"account_id": 7}, delay=1)).result()
    app.handle(7).get_progress()

    send_invoice.enqueue("7")  # type: ignore[arg-type]
    registry.task(aliases=[7])  # type: ignore[list-item]
    registry.task(dedicated_process="yes")  # type: ignore[call-overload]
    registry.batch(size=10, mix_contexts="yes")  # type: ignore[arg-type]
    registry.drain()  # type: ignore[attr-defined]
    app.include_registry(app)  # type: ignore[arg-type]
    app.configure("memory://")  # type: ignore[call-arg]
    app.configure(password_provider="password")  # type: ignore[arg-type]
    sendoff.App(password_provider=open_client)  # type: ignore[arg-type]
    app.worker_lifespan(open_session)  # type: ignore[type-var]
    app.worker_lifespan(yield_bare_resource)  # type: ignore[type-var]
    app.around_job(open_client)  # type: ignore[type-var]
    app.propagate_context("request_id")  # type: ignore[arg-type]
    app.enqueue_by_name("invoices.send", [7])  # type: ignore[arg-type]
    app.enqueue_by_name("invoices.send", account_id=7)  # type: ignore[call-arg]
    app.enqueue_by_name(send_invoice)  # type: ignore[arg-type]
    app.handle("7")  # type: ignore[arg-type]
    sendoff.current().resources["client"] = None  # type: ignore[index]
