import re
from contextlib import closing
from functools import partial

import pytest
from msgspec.structs import replace

import sendoff
from sendoff.bus.health import HealthReporter
from sendoff.dashboard import Dashboard
from tests.dashboard.fixtures import (
    PAGES,
    create_failing_task,
    extract_text,
    extract_urls,
    list_page_ids,
    populate_store,
    record_history,
)
from tests.support.waiting import wait_until

in_memory = pytest.mark.stores("memory")


def test_every_page_shows_an_empty_store(client):
    texts = {page: extract_text(client.get(page)) for page in PAGES}
    assert "Ready for the first job" in texts[""]
    assert "Job 1 does not exist" in texts["job?id=1"]
    assert "Healthy" in texts["doctor"]


def test_every_page_shows_its_part_of_a_busy_store(client, app):
    populate_store(app)
    expected = {
        "": "Running 0 Ready 0 Waiting 1 Retrying 0 Delayed 1 Dead 3",
        "doctor": "Held keys critical",
        "queues": "sendoff:outbox",
        "queue?name=mail": "send mail 0 0 1 0 1 1",
        "jobs": 'orders · mail.eu · "no such mailbox"',
        "job?id=1": "raise ValueError(reason)",
        "job?id=2": "waits behind dead job 1 on key mail",
        "dead": "1 job ValueError: no such mailbox send mail",
        "keys": "mail #1 send mail ValueError: no such mailbox mail 1",
        "schedules": "0 9 1 1 * UTC",
        "routes": "orders topic exchange mail.* ship mail queue mail",
        "routes?key=mail.us": "matches 1 binding.",
        "routes?key=mail": "matches 0 bindings.",
        "messages": "Unroutable 1",
    }
    for page, expected_text in expected.items():
        assert expected_text in extract_text(client.get(page)), page
    with app.worker():
        wait_until(lambda: "live mail 20" in extract_text(client.get("workers")))


@in_memory
def test_bus_that_is_down_shows_with_its_reason(client, app):
    HealthReporter(app._producer.store, "shop", "sending", "amqp://broker/").report(
        "down", "no route"
    )
    assert "down shop sending through amqp://broker/ no route" in extract_text(
        client.get("messages")
    )
    assert "Bus down critical" in extract_text(client.get("doctor"))


@in_memory
def test_every_link_resolves(client, app):
    populate_store(app, "a&b=c#d?e/../%41+")
    visited, discovered = set(), {"./"}
    while unvisited := discovered - visited:
        visited.add(path := unvisited.pop())
        response = client.get(path)
        assert response.status_code == 200, path
        if "task=" not in path and "back=" not in path:
            discovered |= set(extract_urls(response, "href")) - {"#main"}
    assert {item.partition("?")[0] for item in visited} > {"queue", "job", "keys", "style.css"}


@in_memory
def test_job_shows_each_attempts_traceback(client, app, clock):
    @app.task(retry=sendoff.Retry(attempts=3))
    def failing_task():
        raise KeyError(f"step {sendoff.current().attempt}")

    failing_task.enqueue()
    for _ in range(3):
        app.drain()
        clock.advance(3600)
    text = extract_text(client.get("job?id=1"))
    assert re.findall(r"Attempt (\d) failed .*? KeyError: 'step \1' Traceback", text) == [
        "1",
        "2",
        "3",
    ]
    assert re.search("Enqueued 3 h ago.*Attempt 1.*Dead-lettered 60 min ago", text)


@in_memory
def test_charts_line_breaks_where_no_worker_ran(client, app, clock):
    record_history(app, clock, [10, 10, None, 10, *[None] * 12, 0, 10, 10])
    [line] = re.findall(
        r'"completed"><path[^>]*><path class="line" d="([^"]*)"', client.get("").text
    )[:1]
    assert line.count("M") == 2
    for name in ("1h", "24h", "30d"):
        assert "No history" not in extract_text(client.get(f"queue?name=default&range={name}"))


@in_memory
def test_jobs_are_filtered_and_paged(client, app):
    mail, other = create_failing_task(app, queue="mail"), create_failing_task(app, name="other")
    app.enqueue_many(task.job("x") for _ in range(60) for task in (mail, other))
    other.using(delay=60).enqueue("later")

    assert list_page_ids(client, "jobs?queue=mail") == [*range(119, 19, -2)]
    next_urls = extract_urls(client.get("jobs?queue=mail"), 'rel="next" href')
    assert list_page_ids(client, *next_urls) == [*range(19, 0, -2)]
    assert list_page_ids(client, "jobs?task=other&state=scheduled&queue=") == [121]
    assert list_page_ids(client, "jobs?queue=misspelt") == []


def test_retrying_jobs_are_shown_apart_from_delayed_ones(client, app):
    fail = create_failing_task(app, queue="mail", retry=sendoff.Retry(base=3600))
    app.enqueue_many([fail.job("relay is down")] * 3)
    fail.using(delay=3600).enqueue("later")
    app.drain()
    overview = extract_text(client.get(""))
    assert "Retrying 3 Delayed 1" in overview
    assert re.search('queue "mail", every recent attempt has failed.*relay is down', overview)
    assert list_page_ids(client, "jobs?state=retrying") == [3, 2, 1]
    assert list_page_ids(client, "jobs?state=delayed") == [4]


@in_memory
def test_task_that_a_sample_misses_is_listed_with_an_estimate(client, app, monkeypatch):
    common, rare = (create_failing_task(app, name=name) for name in ("common", "rare"))
    app.enqueue_many([common.job("x")] * 600 + [rare.job("x")] * 25)
    assert "rare 0 25 0" in extract_text(client.get("queue?name=default"))
    store = app._producer.store
    monkeypatch.setattr(store, "get_stats", partial(store.get_stats, 200))
    assert "rare 0 ≈ 0 0" in extract_text(client.get("queue?name=default"))
    assert "All common rare" in extract_text(client.get("jobs"))


@in_memory
def test_trace_uses_the_chosen_exchange_and_headers(client, app):
    for name in ("orders", "users"):
        app.exchange(name).subscribe("#", name=name)(lambda body: None)
    regions = app.exchange("regions", type="headers")
    regions.subscribe(headers={"region": "eu"}, name="europe")(lambda body: None)
    app.drain()
    expected = {
        "exchange=users&key=paid": "matches 1 binding",
        'exchange=regions&headers={"region":"eu"}': "matches 1 binding",
        'exchange=regions&headers={"region":"us"}': "matches 0 bindings",
        "exchange=regions&headers=region": "pass a JSON object",
        "key=paid": "'orders', 'regions', 'users'",
    }
    for query, expected_text in expected.items():
        assert expected_text in extract_text(client.get(f"routes?{query}")), query


@in_memory
def test_schedules_are_paged(client, app, record_call):
    names = [f"report:{number:03}" for number in range(60)]
    for name in names:
        app.upsert_schedule(name, "0 8 * * *", record_call.job(1))
    first_page = client.get("schedules")
    second_page = client.get(*extract_urls(first_page, 'rel="next" href'))
    listed = re.findall(r"(\S+) note in", extract_text(first_page) + extract_text(second_page))
    assert listed == names


@pytest.mark.stores("sqlite")
def test_replaced_schedule_is_not_listed(client, url):
    for expression in ("0 8 * * *", "0 9 * * *"):
        with closing(sendoff.App(url)) as release:
            release.cron(expression, create_failing_task(release).job("x"))
            with release.worker():
                wait_until(lambda text=expression: text in client.get("schedules").text)
    assert "0 8 * * *" not in client.get("schedules").text


@in_memory
def test_link_cannot_put_a_notice_on_the_page(client, app):
    populate_store(app)
    location = client.post("pause?queue=mail").headers["location"]
    assert 'Paused queue "mail"' in extract_text(client.get(location))
    assert "Phoned" not in client.get(location.replace("Paused", "Phoned")).text


@in_memory
def test_invalid_request_is_refused_and_changes_nothing(client, app):
    populate_store(app)
    before = app.jobs()
    invalid_paths = (
        "job",
        "job?id=0",
        "job?id=1.5",
        "job?id=²",
        f"job?id={'9' * 5000}",
        "?range=1y",
    )
    for path in (
        *invalid_paths,
        "jobs?state=lost",
        "jobs?after=-1",
        "jobs?queue=%00",
        "keys?after=x",
    ):
        assert client.get(path).status_code == 400, path
    for path in ("purge", "purge?id=", "purge?all=dead&queue=mail", "cancel?all=dead"):
        assert client.post(path).status_code == 400, path
    assert client.post("pause?queue=misspelt").status_code == 404
    assert client.get("queue?name=misspelt").status_code == 404
    assert app.jobs() == before


@in_memory
@pytest.mark.parametrize("back", ["https://elsewhere.example/", "//elsewhere.example", "../x"])
def test_action_redirects_only_within_the_dashboard(client, back):
    response = client.post("retry", params={"id": 1, "back": back})
    assert response.headers["location"].startswith("./?")


@in_memory
def test_control_characters_are_escaped(client, app):
    populate_store(app, error="\x1b[2J\u202eoops")
    pages = "".join(client.get(page).text for page in PAGES)
    assert r"\x1b[2J\u202eoops" in pages
    assert "\x1b" not in pages and "\u202e" not in pages


@in_memory
@pytest.mark.parametrize(
    "error",
    [
        "cannot reach amqp://shop:swordfish@broker/",
        "redis://:fish@swordfish@cache",
        "postgresql://db/shop?password=swordfish",
    ],
)
def test_password_in_a_jobs_url_is_hidden(client, app, error):
    populate_store(app, error=error)
    pages = "".join(client.get(page).text for page in PAGES)
    assert "***" in pages and "fish" not in pages


@pytest.mark.stores("postgres")
def test_stores_password_is_never_shown_or_logged(client, server, url, caplog):
    secret_url = f"{url}{'&' if '?' in url else '?'}password=swordfish"
    for item, status in ((secret_url, 200), (f"{secret_url}&dbname=missing", 503)):
        app = sendoff.App(item)
        server.site = Dashboard(app, auth="external")
        response = client.get("")
        app.close()
        assert response.status_code == status
        assert "swordfish" not in response.text + caplog.text


@in_memory
@pytest.mark.parametrize("flag", ["estimated", "apportioned"])
def test_estimates_are_marked(client, app, monkeypatch, flag):
    populate_store(app)
    store = app._producer.store
    stats = store.get_stats()
    stats.counts = [replace(item, job_count=2_500_000, **{flag: True}) for item in stats.counts]
    monkeypatch.setattr(store, "get_stats", lambda: stats)
    for page in ("", "queues", "queue?name=mail", "jobs", "messages"):
        assert "≈ 2,500,000" in extract_text(client.get(page)), page
    # An apportioned count is exact for the queue, though not for its tasks.
    assert ("Waiting 2,500,000" in extract_text(client.get("queue?name=mail"))) == (
        flag == "apportioned"
    )


@pytest.mark.stores("sqlite")
def test_page_reads_stats_once_and_lists_only_previews(client, app, monkeypatch):
    populate_store(app)
    store, calls = app._producer.store, []
    stats, jobs = store.get_stats, store.list_jobs
    monkeypatch.setattr(store, "get_stats", lambda: calls.append("get_stats") or stats())
    monkeypatch.setattr(
        store, "list_jobs", lambda job_filter: calls.append(job_filter) or jobs(job_filter)
    )
    for page in PAGES:
        calls.clear()
        extract_text(client.get(page))
        assert calls.count("get_stats") == 1 and len(calls) <= 8, page
        assert all(
            item == "get_stats" or item.preview_only or item.id or item.ids for item in calls
        ), page
