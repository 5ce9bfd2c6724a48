"""The search box, the history, masked values and the statistics of each task."""

import re

import pytest
from playwright.sync_api import expect

import sendoff
from sendoff.core.task_counters import TaskCounters
from sendoff.monitoring import task_statistics
from tests.dashboard.fixtures import PAGES, extract_text, extract_urls, list_page_ids

in_memory = pytest.mark.stores("memory")


@pytest.mark.stores("sqlite", "postgres")
def test_search_finds_a_finished_job_and_opens_an_id(page, app, record_call):
    app.enqueue_many(record_call.job(f"{name}@example.com") for name in ("ada", "bob"))
    app.drain()
    record_call.using(delay=3600).enqueue("ada@example.com")
    search_box = page.get_by_role("searchbox")
    search_box.fill("Ada@example.com")
    search_box.press("Enter")
    expect(page.locator("tbody th")).to_have_text(["#3", "#1"])
    page.get_by_role("link", name="Done").click()
    expect(page.locator("tbody th")).to_have_text(["#1"])
    page.get_by_role("link", name="#1").click()
    expect(page.locator(".timeline b")).to_have_text(["Enqueued", "Attempt 1 started", "Succeeded"])
    search_box.fill("#2")
    search_box.press("Enter")
    expect(page.get_by_role("heading", name="Job 2 done")).to_be_visible()


@in_memory
def test_preview_shows_the_match_within_long_arguments(client, record_call):
    record_call.enqueue(f"{'x' * 5000} <b>ada@example.com {'y' * 5000}")
    assert "x &lt;b&gt;ada@example.com y" in client.get("jobs?text=ADA@example.com").text


@in_memory
def test_search_is_paged_and_filtered(client, app, record_call):
    app.enqueue_many(record_call.job(name) for _ in range(60) for name in ("ada", "bob"))
    app.cancel(119)
    app.drain()
    assert list_page_ids(client, "jobs?text=ada") == [*range(119, 19, -2)]
    next_urls = extract_urls(client.get("jobs?text=ada"), 'rel="next" href')
    assert list_page_ids(client, *next_urls) == [*range(19, 0, -2)]
    assert list_page_ids(client, "jobs?state=cancelled") == [119]
    assert "Cancelled" in extract_text(client.get("job?id=119"))
    assert client.get(f"jobs?text={'x' * 1001}").status_code == 400
    assert list_page_ids(client, "jobs?text=%00%ff") == []


@in_memory
def test_search_that_stops_early_says_so(client, app, record_call, monkeypatch):
    app.enqueue_many([record_call.job("bob")] * 1500)
    assert "timeout" not in extract_text(client.get("jobs?text=ada"))
    monkeypatch.setattr("sendoff.dashboard.job_pages.SEARCH_TIMEOUT", 0)
    assert "reached its timeout" in extract_text(client.get("jobs?text=ada"))


def test_no_page_shows_a_masked_value(client, app):
    @app.task(name="pay", sensitive=["card"], retry=sendoff.Retry(attempts=1), keep=60)
    def pay(card: str, password: str, should_fail: bool) -> str:
        sendoff.current().set_progress(1, message=card)
        if should_fail:
            raise ValueError(f"{card} and {password} were refused")
        return card

    secrets = ("swordfish-1", "swordfish-2")
    for should_fail in (True, False):
        pay.using(order_key=str(should_fail)).enqueue(*secrets, should_fail)
    pay.using(delay=3600, headers={"x-api-key": "swordfish-3"}).enqueue(*secrets, False)
    app.cron("0 9 1 1 *", pay.job(*secrets, False))
    app.drain()
    group_page = next(url for url in extract_urls(client.get("dead"), "href") if "group=" in url)
    job_lists = (f"jobs?state={state}" for state in ("dead", "delayed", "done"))
    for path in (*PAGES, *job_lists, group_page, "job?id=2", "job?id=3", "jobs?text=refused"):
        response = client.get(path)
        assert response.status_code == 200 and "swordfish" not in response.text, path
    assert '"card": "***"' in extract_text(client.get("job?id=1"))
    assert list_page_ids(client, "jobs?text=swordfish") == []


@in_memory
def test_task_has_its_throughput_failure_rate_and_percentiles(client, app, clock):
    counters, store = TaskCounters(completions=900, failures=100), app._get_store()
    counters.wait.add_duration(0.0095, 1000)
    for seconds, attempt_count in ((0.95, 900), (19, 80), (290, 20)):
        counters.run.add_duration(seconds, attempt_count)
    task_statistics.submit_task_counters(store, {"send": counters})
    task_statistics.merge_task_reports(store)
    clock.advance(300)
    assert re.search(
        r"send 900 3 10% 8.75 ms 9.88 ms 9.98 ms 889 ms 18 s 5 min",
        extract_text(client.get("tasks")),
    )
