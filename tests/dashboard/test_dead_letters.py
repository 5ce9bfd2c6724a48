"""Error groups, and the actions on several dead jobs."""

import re

import pytest

from tests.dashboard.fixtures import (
    create_failing_task,
    extract_text,
    extract_urls,
    list_job_ids,
    list_page_ids,
)


def kill_jobs(app, task, *reasons):
    app.enqueue_many(task.job(reason) for reason in reasons)
    app.drain()


def find_action(client, pattern, page="dead"):
    return next(url for url in extract_urls(client.get(page), "action") if re.search(pattern, url))


def post_action(client, url):
    return extract_text(client.post(url, follow_redirects=True))


@pytest.mark.stores("sqlite", "postgres")
def test_group_lists_its_members_and_is_changed_alone(client, app):
    reasons = ("HTTP 503", "HTTP 404", "no customer cus_Nf3kQz", "no customer cus_8aLp2w")
    kill_jobs(app, create_failing_task(app), *reasons, "HTTP 503")
    group_urls = {url for url in extract_urls(client.get("dead"), "href") if "group=" in url}
    pages = {tuple(list_page_ids(client, url)): url for url in group_urls}
    assert pages.keys() == {(5, 1), (2,), (4, 3)}
    retry_customers = find_action(client, "^retry", pages[4, 3])
    purge_unavailable = find_action(client, "^purge", pages[5, 1])
    assert 'Retried 2 dead jobs of fail in queue "default".' in post_action(client, retry_customers)
    assert "Purged 2 dead jobs" in post_action(client, purge_unavailable)
    assert "Nothing was changed" in post_action(client, purge_unavailable)
    assert (list_job_ids(app, "ready"), list_job_ids(app, "dead")) == ([3, 4], [2])


@pytest.mark.parametrize("selector", ["group=", "all=dead"])
def test_action_skips_jobs_that_died_after_the_page_was_loaded(client, app, clock, selector):
    fail = create_failing_task(app)
    fail.using(delay=60).enqueue("disk full")
    kill_jobs(app, fail, "disk full")
    purge = find_action(client, f"^purge.*{selector}")
    kill_jobs(app, fail, "disk full")
    clock.advance(60)
    app.drain()
    assert "Purged 1 dead job" in post_action(client, purge)
    assert list_job_ids(app, "dead") == [1, 3]


@pytest.mark.stores("memory")
def test_purging_all_keeps_messages_in_transit(client, app):
    app.exchange("orders").publish("nobody", 1)
    kill_jobs(app, create_failing_task(app), "disk full")
    post_action(client, find_action(client, "^purge.*all=dead"))
    assert [job.queue for job in app.jobs(state="dead")] == ["sendoff:outbox"]


@pytest.mark.stores("memory")
def test_members_are_paged_past_other_groups(client, app, monkeypatch):
    monkeypatch.setattr("sendoff.dashboard.dead_letter_pages.MAX_SCANNED_JOBS", 70)
    kill_jobs(app, create_failing_task(app), *["late"] * 60, *["full"] * 75, "late")
    next_urls = [url for url in extract_urls(client.get("dead"), "href") if "group=" in url]
    next_urls = [next(url for url in next_urls if 136 in list_page_ids(client, url))]
    job_ids = []
    while next_urls:
        job_ids += list_page_ids(client, next_urls[0])
        next_urls = extract_urls(client.get(next_urls[0]), 'rel="next" href')
    assert job_ids == [136, *range(60, 0, -1)]
