"""The dashboard's page of messages in Chromium, on every transport."""

import pytest
from playwright.sync_api import expect

from sendoff.dashboard import Dashboard, Token
from tests.dashboard.browser import launch_browser, open_page, refresh_until, run_server
from tests.dashboard.fixtures import SECRET


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


def test_page_follows_a_message_through_an_outage(browser, bus, shop, orders, depot):
    with run_server() as server, shop.worker():
        server.site = Dashboard(shop, auth=Token(SECRET))
        with open_page(browser, server) as page:
            page.get_by_role("link", name="Messages").click()
            connection = page.locator(".row", has_text="shop sending")
            with bus.outage():
                orders.publish("order", 1)
                refresh_until(page, connection.get_by_text("down", exact=True).is_visible)
                refresh_until(page, lambda: page.locator("#waiting").inner_text() == "1")
            refresh_until(page, connection.get_by_text("connected", exact=True).is_visible)
            refresh_until(page, lambda: page.locator("#sent").inner_text() == "1")
            expect(page.locator("#waiting")).to_have_text("0")
            assert ":***@" in connection.inner_text() or "@" not in connection.inner_text()

            assert depot.drain_bodies() == [1]
            server.site = Dashboard(depot.app, auth=Token(SECRET))
            page.reload()
            expect(page.locator("#applied")).to_have_text("1")
