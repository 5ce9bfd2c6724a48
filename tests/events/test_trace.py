"""`trace_message` within one store."""

import pytest

import sendoff


@pytest.mark.parametrize("key", ["invoice-4711", "1", 'Büro "7" 100%\\'])
def test_trace_follows_a_key_from_the_outbox_into_the_history(app, key):
    orders = app.exchange("orders")

    @orders.subscribe("order.*", name="book")
    def book(order: dict[str, str]):
        if order["text"] == "invalid":
            raise sendoff.Permanent("no such account")

    for text in ("x" * 5000, "invalid", "blocked"):
        orders.using(order_key=key).publish("order.changed", {"text": text})
    orders.using(subject=key).publish("unknown", {"text": ""})
    orders.using(order_key=f"{key}0").publish("order.changed", {"text": key})
    assert [(entry.side, entry.status) for entry in app.trace_message(key)] == [
        ("sender", "waiting")
    ] * 4

    app.drain()
    unroutable, applied, dead, blocked = trace = app.trace_message(key)
    assert [entry.status for entry in trace] == ["unroutable", "applied", "dead", "received"]
    assert (applied.receiver, applied.routing_key) == ("book", "order.changed")
    assert applied.finished_at and blocked.stored_at and blocked.finished_at is None
    assert "no such account" in dead.error and unroutable.subject == key
    app.cancel(blocked.job_id)
    assert app.trace_message(key)[-1].status == "cancelled"


@pytest.mark.stores("memory")
def test_trace_says_when_it_omits_older_entries(app, monkeypatch):
    monkeypatch.setattr("sendoff.monitoring.message_trace.MAX_ENTRY_COUNT", 2)
    orders = app.exchange("orders")
    handles = [orders.using(order_key="a").publish("order", number) for number in range(3)]
    orders.publish_many([("order", "a")] * 5)
    trace = app.trace_message("a")
    assert trace.is_partial
    assert [entry.job_id for entry in trace] == [handle.id for handle in handles[1:]]
    with pytest.raises(sendoff.ConfigurationError, match="id_or_key"):
        app.trace_message("")
