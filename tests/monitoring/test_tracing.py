from contextlib import nullcontext

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import sendoff
from harness import RabbitMQ
from tests.support.waiting import wait_until


@pytest.fixture
def get_spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # The real setter works only once in a process.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return lambda name: [span for span in exporter.get_finished_spans() if span.name == name]


def test_each_attempt_is_a_child_of_the_enqueue_within_the_request(app, get_spans):
    @app.task(name="send", retry=sendoff.Retry(base=0))
    async def send():
        with trace.get_tracer("shop").start_as_current_span("smtp"):
            if sendoff.current().attempt == 1:
                raise OSError("refused")

    with trace.get_tracer("shop").start_as_current_span("request") as request:
        job = send.enqueue()
    app.drain()
    [enqueue], attempts = get_spans("send send"), get_spans("process send")
    assert enqueue.parent == request.get_span_context()
    assert [item.parent.span_id for item in attempts] == [enqueue.context.span_id] * 2
    assert [item.status.is_ok for item in attempts] == [False, True]
    assert [item.parent for item in get_spans("smtp")] == [item.context for item in attempts]
    assert {item.attributes["messaging.message.id"] for item in [enqueue, *attempts]} == {
        str(job.id)
    }


@pytest.mark.stores("memory")
def test_batch_is_linked_to_each_of_its_enqueues(app, get_spans):
    record = app.batch(size=10, name="record")(lambda hits: None)
    record.enqueue(1), record.enqueue(2)
    app.drain()
    [batch] = get_spans("process record")
    assert batch.parent is None
    sent = [item.context.span_id for item in get_spans("send record")]
    assert [link.context.span_id for link in batch.links] == sent


@pytest.mark.stores("memory")
def test_nothing_is_stored_without_a_provider(app):
    app.task(lambda: None, name="send").enqueue()
    assert app.jobs()[0].context is None


@pytest.mark.parametrize("over_bus", [False, True])
def test_trace_follows_a_message_to_its_subscriber(get_spans, over_bus, tmp_path):
    with RabbitMQ() if over_bus else nullcontext() as broker:
        bus = broker and broker.url()
        app = sendoff.App("memory://", name="shop", bus=bus, files=tmp_path)
        orders, files = app.exchange("orders"), []

        @orders.subscribe("#", name="ship")
        def ship(order):
            files.append(sendoff.current().attachments["a"].read())

        with app.worker():
            orders.using(attachments={"a": b"1"}).publish("order.eu", {})
            [process_span] = wait_until(lambda: get_spans("process ship"))
    assert process_span.parent.span_id == get_spans("send orders")[0].context.span_id
    assert files == [b"1"]
    sent, processed = get_spans("send orders")[0].attributes, process_span.attributes
    assert sent["messaging.message.id"] == processed["messaging.message.id"]
    assert {item["messaging.destination.name"] for item in (sent, processed)} == {"orders"}
    assert processed["messaging.destination.subscription.name"] == "ship"


@pytest.mark.stores("memory")
def test_failed_spans_have_an_error_type(app, get_spans):
    app.queue("default", capacity=1, overflow="reject")
    errors = [None, sendoff.Snooze(0), OSError("refused")]

    @app.task(name="mail", retry=sendoff.Retry(base=0))
    def mail():
        if error := errors.pop():
            raise error

    mail.enqueue()
    with pytest.raises(sendoff.QueueFull):
        mail.enqueue()
    app.drain()
    assert [
        (span.attributes.get("error.type"), span.status.is_ok)
        for span in get_spans("send mail") + get_spans("process mail")
    ] == [
        (None, True),
        (f"{sendoff.QueueFull.__module__}.QueueFull", False),
        ("OSError", False),
        (None, True),
        (None, True),
    ]


@pytest.mark.stores("memory")
def test_send_span_for_several_queues_names_no_destination(app, record_call, get_spans):
    app.enqueue_many([record_call.job(1), record_call.using(queue="other").job(2)])
    [span] = get_spans("send note")
    assert span.attributes["messaging.batch.message_count"] == 2
    assert "messaging.destination.name" not in span.attributes
