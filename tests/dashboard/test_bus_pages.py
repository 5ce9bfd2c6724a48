"""The hub's page and the trace page, in a browser."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import PHONE_WIDTH, assert_page_fits, perform_action
from tests.hub.environment import HubEnvironment, build_event

KEY = "<b>invoice-4711</b>"


@pytest.mark.stores("sqlite")
def test_operator_finds_traces_and_reruns_a_dead_event(page, url):
    page.goto("")
    expect(page.get_by_role("link", name="Hub", exact=True)).to_have_count(0)
    with closing(HubEnvironment(url, None)) as hub:
        erp, depot = hub.create_client("erp", rate="100/s"), hub.create_client("depot", "globex")
        hub.start().add_route("erp", "depot", "order.*")
        erp.publish(*(build_event(number, id=f"v{number}", partitionkey=KEY) for number in (1, 2)))
        for _ in range(2):
            batch = depot.post("/v1/queue/receive", headers={"sendoff-max-attempts": "1"}).json()
            depot.acknowledge(batch, count=0)

        page.goto("")
        page.get_by_role("link", name="Hub", exact=True).click()
        expect(page.locator("#system-erp")).to_contain_text("HTTP · 1 token · rate 100/s")
        expect(page.locator("#company-2")).to_contain_text("globex")
        expect(page.locator("#system-depot [data-label=Backlog]")).to_have_text("1")
        expect(page.locator("#hub-routes tbody")).to_contain_text("erp → depot cross-company")
        page.set_viewport_size({"width": PHONE_WIDTH, "height": 700})
        assert_page_fits(page)

        page.get_by_role("link", name=KEY).click()
        expect(page.get_by_role("textbox", name="Message id")).to_have_value(KEY)
        expect(page.locator("tbody .badge")).to_have_text(["dead", "waiting"])
        assert_page_fits(page)
        page.go_back()
        perform_action(page, "Re-run", "Retried job")
        assert depot.consume_events(2) == [1, 2]
