"""The conditions, the order and the limits of a search."""

import asyncio
import json
import random
from datetime import timedelta
from unicodedata import normalize

import pytest

import sendoff
from sendoff.core.job import InsertBatch, JobAttributes
from sendoff.core.search import JobQuery
from sendoff.monitoring import search
from sendoff.monitoring.search import search_jobs


def find_ids(app, text=None, **conditions):
    return [job.id for job in app.search_jobs(text, **conditions)]


def test_conditions_select_the_same_jobs_while_stored_and_in_the_history(app, record_call):
    other = app.task(lambda value: None, name="other", queue="mail")
    ids = [
        handle.id
        for handle in (
            record_call.enqueue("Ada@Example.com"),
            record_call.using(order_key="invoice-a").enqueue('say "hi" \\ 100%_'),
            record_call.using(partition_key="acme", headers={"plan": "pro"}).enqueue("Иван"),
            other.using(debounce_key="draft-b", headers={"plan": "pro", "seats": 3}).enqueue("x"),
        )
    ]
    cases = [
        ("ada@example.COM", {}, [0]),
        ('"hi" \\ 100%_', {}, [1]),
        ("10_", {}, []),
        ("иван", {}, [2]),
        ("invoice-a", {}, [1]),
        ("acme", {}, [2]),
        ("draft-b", {}, [3]),
        ("pro", {}, [3, 2]),
        (str(ids[3]), {}, [3]),
        ("'; DROP TABLE jobs; --\0\ud800", {}, []),
        ("", {}, [3, 2, 1, 0]),
        ("", {"task": "other"}, [3]),
        ("pro", {"queue": "default"}, [2]),
        ("", {"order_key": "invoice-a"}, [1]),
        ("", {"order_key": "invoice"}, []),
        ("", {"partition_key": "acme"}, [2]),
        ("", {"headers": {"plan": "pro", "seats": 3}}, [3]),
        ("", {"headers": {"seats": 4}}, []),
        ("", {"before": ids[2]}, [1, 0]),
        ("", {"state": "dead"}, []),
    ]
    for _ in ("stored", "history"):
        actual = [find_ids(app, text, **conditions) for text, conditions, _ in cases]
        assert actual == [[ids[index] for index in indexes] for _, _, indexes in cases]
        app.drain()
    assert app.jobs() == []
    assert asyncio.run(app.asearch_jobs("acme", state="done")) == app.search_jobs("acme")


def test_text_matches_errors(app):
    @app.task
    def fail(number: int) -> None:
        raise sendoff.Permanent(f"mailbox {number} is full")

    handles = app.enqueue_many(map(fail.job, (11, 22)))
    app.drain()
    [job] = app.search_jobs("Mailbox 22")
    assert (job.id, job.state) == (handles[1].id, "dead")
    assert job.finished_at >= job.created_at


def test_text_matches_json_that_escapes_non_ascii_characters(app, record_call):
    payload = json.dumps({"value": "张三 Müller"})
    app._get_store().insert_jobs([InsertBatch(JobAttributes("note", "default"), [payload])])
    for _ in ("stored", "history"):
        assert len(app.search_jobs("张三")) == len(app.search_jobs("müller")) == 1
        app.drain()


def test_period_applies_to_the_end_or_else_to_the_enqueue(app, clock, record_call):
    finished, pending = record_call.enqueue(1), record_call.using(delay=86400).enqueue(2)
    clock.advance(7200)
    app.drain()
    clock.advance(60)
    assert find_ids(app, since=timedelta(hours=1)) == [finished.id]
    assert find_ids(app, until=clock.now - timedelta(hours=1)) == [pending.id]
    assert find_ids(app, since=30) == []


def test_pages_list_each_job_once_newest_first(app, record_call, monkeypatch):
    monkeypatch.setattr(search, "MIN_SCAN_SIZE", 3)
    monkeypatch.setattr(search, "MAX_SCAN_SIZE", 10)
    rng, expected = random.Random(3), []
    for _ in range(4):
        values = [rng.choice(["match", "other"]) for _ in range(30)]
        handles = app.enqueue_many(
            record_call.using(delay=rng.choice([None, 3600])).job(value) for value in values
        )
        expected += [
            item.id for item, value in zip(handles, values, strict=True) if value == "match"
        ]
        app.cancel(rng.choice(handles).id)
        app.drain()

    actual = list(page := app.search_jobs("match", limit=7))
    while page.has_more:
        actual += (page := app.search_jobs("match", limit=7, before=page[-1].id))
    assert [job.id for job in actual] == expected[::-1]
    assert {job.state for job in actual} >= {"scheduled", "done"}


def test_search_that_reaches_its_timeout_says_so(app, record_call, monkeypatch):
    monkeypatch.setattr(search, "MIN_SCAN_SIZE", 1)
    for value in ("old", "new"):
        record_call.enqueue(value)
        app.drain()
    result = search_jobs(app._get_store(), JobQuery("old"), timeout=0)
    assert (result, result.is_partial) == ([], True)
    result = app.search_jobs("old")
    assert (len(result), result.is_partial, result.has_more) == (1, False, False)


@pytest.mark.stores("sqlite")
def test_named_app_finds_only_its_own_jobs(app, url):
    apps = [sendoff.App(url, name=name) for name in ("shop", "blog")]
    for named_app in apps:
        task = named_app.task(lambda: None, name="task")
        task.enqueue()
        named_app.drain()
        task.enqueue()
    assert [[job.app for job in named_app.search_jobs()] for named_app in apps] == [
        ["shop", "shop"],
        ["blog", "blog"],
    ]
    assert len(app.search_jobs()) == 4
    for named_app in apps:
        named_app.close()


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    "conditions",
    [{"text": 7}, {"text": "x" * 1001}, {"state": "ok"}, {"limit": 0}, {"since": "1h"}, {"key": 1}],
)
def test_invalid_condition_is_rejected_by_name(app, conditions):
    with pytest.raises(sendoff.ConfigurationError, match=next(iter(conditions))):
        app.search_jobs(**conditions)


@pytest.mark.parametrize("stored_form", ["NFC", "NFD"])
def test_composed_and_decomposed_letters_match_each_other(app, record_call, stored_form):
    handle = record_call.enqueue(normalize(stored_form, "Zoë"))
    for _ in range(2):
        for form in ("NFC", "NFD"):
            assert find_ids(app, normalize(form, "zoë")) == [handle.id]
        app.drain()


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"since": 1_800_000_000}, "fromtimestamp"),
        ({"until": 1_800_000_000.5}, "fromtimestamp"),
        ({"since": timedelta(hours=1), "until": timedelta(hours=2)}, "later than until"),
    ],
)
def test_timestamp_or_reversed_period_is_rejected(app, conditions, expected):
    with pytest.raises(sendoff.ConfigurationError, match=expected):
        app.search_jobs(**conditions)
