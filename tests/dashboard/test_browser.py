"""The dashboard in Chromium. Tests advance the page's clock to trigger a refresh."""

import re

import pytest
from playwright.sync_api import expect

from sendoff.dashboard import Dashboard, Token
from tests.dashboard.browser import (
    MARKUP,
    PHONE_WIDTH,
    assert_page_fits,
    perform_action,
    refresh_until,
)
from tests.dashboard.fixtures import (
    PAGES,
    SECRET,
    create_failing_task,
    list_job_ids,
    populate_store,
)

pytestmark = pytest.mark.stores("memory")


def test_markup_stays_text_and_every_page_fits_a_phone(page, app):
    populate_store(app, MARKUP + "w" * 100, MARKUP + "e" * 100)
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 700})
    with app.worker():
        page.goto("queues")
        queue = page.get_by_role("link", name=MARKUP).get_attribute("href")
        for path in (queue, *PAGES):
            page.goto(path or "/")
            assert_page_fits(page)
            has_data = path not in ("trace", "hub")  # test_bus_pages.py gives these their data.
            assert (MARKUP in page.locator("main").text_content()) == has_data, path


def test_purge_requires_confirmation_and_works_by_keyboard(page, app):
    create_failing_task(app).enqueue("disk full")
    app.drain()
    page.goto("dead")
    keys = page.keyboard
    # Past the skip link, to the second button.
    for key in ("Tab", "Enter", "Tab", "Tab", "Enter"):
        keys.press(key)
    expect(page.get_by_role("alertdialog")).to_contain_text("Delete every dead job permanently?")
    keys.press("Enter")
    expect(page.get_by_role("alertdialog")).to_be_hidden()
    assert list_job_ids(app, "dead") == [1]
    for key in ("Enter", "Tab", "Enter"):
        keys.press(key)
    expect(page.get_by_role("status")).to_have_text("Purged 1 dead job.")
    expect(page).to_have_url(re.compile(r"/dead$"))
    assert app.jobs() == []


def test_operator_follows_a_finding_and_frees_a_key(page, app):
    populate_store(app)
    page.reload()
    page.get_by_role("link", name="findings").click()
    page.locator("article", has_text="Held keys").get_by_role("link").click()
    page.get_by_role("button", name="Re-run").click()
    expect(page.get_by_role("heading", name="No key is held")).to_be_visible()
    assert list_job_ids(app, "ready") == [1]


def test_jobs_are_filtered_by_state_and_task(page, app):
    populate_store(app)
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_role("link", name="Dead 3").click()
    page.get_by_label("Task").select_option("ship mail")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody tr")).to_have_text([re.compile("ship mail")])


def test_double_click_acts_once_and_the_notice_moves_nothing(page, app):
    fail = create_failing_task(app)
    app.enqueue_many(fail.using(order_key=key).job("x") for key in "abc")
    app.drain()
    page.goto("keys")
    button = page.get_by_role("button", name="Re-run").first
    box = button.bounding_box()
    button.click()
    expect(page.get_by_role("status")).to_have_text("Retried job 1.")
    expect(page.locator(".click-guard")).to_be_hidden()
    assert button.bounding_box() == box
    # The second click of a slow double click arrives on the next page, at the next row's button.
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.get_by_role("button", name="Re-run").last.dblclick()
    expect(page.get_by_role("status")).to_have_text("Retried job 3.")
    assert list_job_ids(app, "dead") == [2]


def test_click_outside_a_confirmation_does_nothing(page, app):
    populate_store(app)
    page.goto("keys")
    box = page.get_by_role("button", name="Re-run").bounding_box()
    page.get_by_role("button", name="Purge…").click()
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    expect(page.get_by_role("alertdialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("alertdialog")).to_be_hidden()
    assert 1 in list_job_ids(app, "dead")


def test_filters_survive_an_action(page, app):
    populate_store(app)
    page.goto("jobs?queue=mail&state=delayed")
    page.get_by_role("link", name="#3").click()
    perform_action(page, "Cancel job…", "Cancelled job 3.")
    expect(page).to_have_url(re.compile(r"/jobs\?queue=mail&state=delayed$"))


def test_page_says_that_it_is_paused_while_text_is_selected(page):
    page.get_by_role("heading", name="Overview").select_text()
    expect(page.locator("#live")).to_have_text("Paused")
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("#live")).to_have_text("Live")


def test_refresh_preserves_focus_and_input(page, app):
    fail = create_failing_task(app)
    first, *_ = [fail.enqueue("x") for _ in range(2)]
    page.goto("jobs?state=ready")
    page.get_by_role("textbox", name="Partition").fill("12")
    page.get_by_role("link", name="#2").focus()
    first.cancel()
    fail.enqueue("x")
    refresh_until(page, lambda: page.locator("tbody th").all_inner_texts() == ["#3", "#2"])
    expect(page.get_by_role("link", name="#2")).to_be_focused()
    expect(page.get_by_role("textbox", name="Partition")).to_have_value("12")


def test_paused_page_sends_no_requests(page, app):
    live = page.locator("#live")
    live.click()
    page.reload()
    expect(live).to_have_text("Paused")
    page.evaluate("window.calls = 0; const real = fetch; fetch = (to) => (calls++, real(to)); 0")
    page.clock.run_for(10_000)
    assert page.evaluate("calls") == 0
    populate_store(app)
    live.click()
    refresh_until(page, page.get_by_role("link", name="Dead letters 3").is_visible)


def test_failed_refresh_shows_an_alert_until_it_recovers(page, server, app):
    original_app, alert = server.site, page.get_by_role("alert")
    server.site = Dashboard(app, auth=Token(f"another {SECRET}"))
    refresh_until(page, alert.is_visible)
    expect(alert).to_contain_text("This page is out of date. Add ?token=")
    server.site = original_app
    refresh_until(page, alert.is_hidden)


def test_theme_follows_the_system_until_it_is_switched(page):
    def is_dark():
        color = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", color)[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="light and dark").click()
    page.reload()
    assert not is_dark()


def test_mounted_dashboard_works_without_scripts(browser, server, app):
    populate_store(app)
    dashboard = Dashboard(app, auth=Token(SECRET))
    server.site = lambda scope, *rest: dashboard(scope | {"root_path": "/admin"}, *rest)
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(f"{server.address}/admin/job?id=3&token={SECRET}")
        page.get_by_role("button", name="Cancel job…").click()
        page.get_by_role("alertdialog").get_by_role("button", name="Cancel job").click()
        expect(page.get_by_role("status")).to_have_text("Cancelled job 3.")
        assert [cookie["path"] for cookie in context.cookies()] == ["/admin"]
    assert list_job_ids(app, "scheduled") == []
