"""Partitions on the dashboard."""

import pytest
from playwright.sync_api import expect

from sendoff.dashboard import Dashboard, Token
from tests.dashboard.browser import MARKUP, assert_page_fits, perform_action
from tests.dashboard.fixtures import SECRET

pytestmark = pytest.mark.stores("memory")

KEY = f"{MARKUP}&a=b#{'w' * 100}"


@pytest.fixture(autouse=True)
def partitioned_jobs(app, record_call):
    app.enqueue_many(record_call.using(partition_key=key).job(key) for key in (KEY, KEY, "acme"))


@pytest.mark.parametrize("width", [320, 1280])
def test_partition_is_paused_listed_and_resumed(page, app, calls, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.goto("queue?name=default")
    row = page.get_by_role("row").filter(has_text=KEY)
    row.get_by_role("button", name="Pause partition…").click()
    expect(page.get_by_role("alertdialog")).to_contain_text(KEY)
    page.get_by_role("button", name="Pause partition", exact=True).click()
    expect(page.get_by_role("status")).to_contain_text(f'Paused partition "{KEY}"')
    expect(row).to_contain_text("paused")
    app.drain()
    assert calls == ["acme"]

    for path in ("doctor", "job?id=1", "queue?name=default"):
        page.goto(path)
        assert_key_is_text(page)
    page.get_by_role("link", name=KEY).click()
    expect(page.get_by_role("textbox", name="Partition")).to_have_value(KEY)
    expect(page.locator("tr[id^=job-]")).to_have_count(2)
    assert_key_is_text(page)

    perform_action(page, "Resume partition…", "Resumed partition")
    app.drain()
    assert calls == ["acme", KEY, KEY]


def assert_key_is_text(page):
    assert KEY in page.locator("main").text_content()
    assert_page_fits(page)


def test_invalid_or_forbidden_action_pauses_nothing(client, server, app):
    assert client.post("pause-partition?queue=default").status_code == 400
    assert client.post("pause-partition?queue=missing&partition=acme").status_code == 404
    server.site = Dashboard(app, auth=Token(SECRET), read_only=True)
    assert client.post("pause-partition?queue=default&partition=acme").status_code == 403
    assert "Pause partition" not in client.get("queue?name=default").text
    assert not app.status()[0].paused
    assert [partition.paused for partition in app.list_partitions("default")] == [False, False]
