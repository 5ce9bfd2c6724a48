"""The handler gets values equal to those passed, or enqueue refuses them, on every store."""

import json
from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec
import pytest

import sendoff
from tests.core.samples import REJECTED_VALUES, SUPPORTED_VALUES, create_handler


def test_values_arrive_equal_and_of_their_own_type(app):
    arrivals = {}
    for name, (annotation, value) in SUPPORTED_VALUES.items():
        task = app.task(create_handler(annotation, arrivals.setdefault(name, []).append), name=name)
        # Each store has a fast path for a single job, and another path for several.
        task.enqueue(value)
        app.enqueue_many([task.job(value)] * 2)
        task.enqueue(value)
    app.drain()
    for name, (_, value) in SUPPORTED_VALUES.items():
        assert [(type(received), received) for received in arrivals[name]] == [
            (type(value), value)
        ] * 4, name


@pytest.mark.stores("sqlite")
def test_values_that_would_not_arrive_equal_are_refused_before_any_sql(app, tmp_path):
    for name, (annotation, value) in REJECTED_VALUES.items():
        task = app.task(create_handler(annotation), name=name)
        with pytest.raises(sendoff.InvalidJob, match=f'argument "value" of {name}'):
            task.enqueue(value)
    assert not list(tmp_path.iterdir())


def test_raw_json_with_line_breaks_stays_within_its_own_job(app, calls):
    task = app.task(create_handler(msgspec.Raw, lambda raw: calls.append(json.loads(bytes(raw)))))
    app.queue("default", concurrency=1)
    app.enqueue_many(task.job(msgspec.Raw(text)) for text in (b"[\n1]", b"2"))
    app.drain()
    assert (calls, app.jobs()) == ([[1], 2], [])


@pytest.mark.stores("memory")
@pytest.mark.parametrize("fold", [0, 1])
def test_local_time_in_the_hour_that_repeats_arrives_as_the_same_instant(app, calls, fold):
    local_time = datetime(2030, 10, 27, 2, 30, fold=fold, tzinfo=ZoneInfo("Europe/Berlin"))
    app.task(create_handler(datetime, calls.append)).enqueue(local_time)
    app.drain()
    assert [received.timestamp() for received in calls] == [local_time.timestamp()]


def test_arguments_are_stored_by_name_as_they_were_at_enqueue(app, calls):
    @app.task
    def tag(user: int, tags: list[str], notify: bool = True):
        calls.append(tags)

    tags = ["a"]
    tag.enqueue(7, tags)
    tags.append("added later")
    assert json.loads(app.jobs()[0].payload) == {"user": 7, "tags": ["a"]}
    app.drain()
    assert calls == [["a"]]


def test_payload_may_take_one_mebibyte_and_no_more(app, record_call, calls):
    largest = "x" * (2**20 - len('{"value":""}'))
    with pytest.raises(sendoff.InvalidJob, match=r"1,048,577 bytes.*1,048,576.*attachment"):
        record_call.enqueue(largest + "x")
    with pytest.raises(sendoff.InvalidJob, match='argument "value"'):
        record_call.enqueue("é" * 2**19)
    app.enqueue_many([record_call.job(largest)] * 3)
    app.drain()
    assert calls == [largest] * 3


def test_names_keys_and_headers_keep_their_awkward_characters(app, calls):
    text = 'it\'s 100% "$1" :name ? \\u0000 {a,b} é 🚀'
    headers = {text: text + "\0\n", "big": 2**70, "tiny": 5e-324, "none": None, "yes": True}

    @app.task(name=text, queue=text, retry=sendoff.Retry(attempts=2, base=0))
    def record_job():
        job = sendoff.current()
        calls.append((job.task, job.queue, job.order_key, job.headers))
        raise OSError(text)

    record_job.using(order_key=text + "\n", idempotency_key=text, headers=headers).enqueue()
    app.drain()
    assert calls == [(text, text, text + "\n", headers)] * 2
    assert [job.failures[0].error.split("\n")[0] for job in app.jobs(queue=text, task=text)] == [
        f"OSError: {text}"
    ]
