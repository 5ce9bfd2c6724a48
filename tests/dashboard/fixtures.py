"""Test data for the dashboard, and helpers that parse its responses."""

import html
import re

import sendoff
from sendoff.core.counters import QueueCounters
from sendoff.monitoring import timeseries

SECRET = "a-token-for-the-tests"
BEARER = {"Authorization": f"Bearer {SECRET}"}
PAGES = (
    *("", "doctor", "queues", "jobs", "job?id=1", "dead", "keys"),
    *("tasks", "workers", "schedules", "routes", "messages", "trace", "hub"),
)


def create_failing_task(app, **options):
    @app.task(**{"name": "fail", "retry": sendoff.Retry(attempts=1)} | options)
    def fail(reason: str):
        raise ValueError(reason)

    return fail


def populate_store(app, text="mail", error="no such mailbox"):
    """Create data for every page, with `text` in every name. Job 1 is dead, and holds a key."""
    fail = create_failing_task(app, name=f"send {text}", queue=text)
    orders = app.exchange("orders")

    @orders.subscribe(f"{text}.*", name=f"ship {text}", queue=text)
    def ship(order: str):
        raise sendoff.Permanent(order)

    app.cron("0 9 1 1 *", fail.job(error))
    fail.using(order_key=text, headers={"note": error}).enqueue(error)
    fail.using(order_key=text).enqueue(error)
    fail.using(delay=3600).enqueue(error)
    orders.publish(f"{text}.eu", error)
    orders.publish("nobody", error)
    app.drain()


def record_history(app, clock, completions):
    """Report that many completions in each ten seconds. None is a time with no worker."""
    create_failing_task(app).using(delay=86400).enqueue("later")
    store = app._producer.store
    clock.advance(5)
    timeseries.run_rollup(store, 0)
    for count in completions:
        clock.advance(10)
        if count is not None:
            timeseries.submit_counters(store, {"default": QueueCounters(completions=count)})
            timeseries.run_rollup(store, 0)


def extract_text(response):
    """Return the visible text of the page's main content, on one line."""
    assert response.status_code == 200, response.text
    main = response.text.partition("</header>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())


def extract_urls(response, attribute):
    return [html.unescape(url) for url in re.findall(f' {attribute}="([^"]*)"', response.text)]


def list_page_ids(client, path):
    """Return the ids of the jobs in the table of the page `path`."""
    return [int(item) for item in re.findall(r'id="job-(\d+)"', client.get(path).text)]


def list_job_ids(app, state):
    return [job.id for job in app.jobs(state=state)]
