"""Serves a dashboard, and opens it in Chromium."""

import socket
import threading
from contextlib import closing, contextmanager

import uvicorn
from playwright.sync_api import expect, sync_playwright

from harness.programs import find_program
from tests.dashboard.fixtures import SECRET
from tests.support.waiting import wait_until

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
MARKUP = """<img src=x onerror="alert(1)">'</script>{{7*7}}"""
PHONE_WIDTH = 320
expect.set_options(timeout=30_000)


class Server:
    """Passes each request to the ASGI app `site`, which a test may replace."""

    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"
        self.site = None

    async def __call__(self, scope, receive, send):
        await self.site(scope, receive, send)


@contextmanager
def run_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(listener.getsockname()[1])
        runner = uvicorn.Server(uvicorn.Config(server, lifespan="off", log_config=None))
        thread = threading.Thread(target=runner.run, args=([listener],))
        thread.start()
        try:
            yield server
        finally:
            runner.should_exit = True
            thread.join()


@contextmanager
def launch_browser():
    """Start Chromium. Until it is closed, this thread cannot start another event loop."""
    program = find_program("chromium", install="apt-get install chromium")
    with (
        sync_playwright() as playwright,
        closing(
            playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)
        ) as browser,
    ):
        yield browser


@contextmanager
def open_page(browser, server):
    """Yield a signed-in page. A script error, a CSP violation or an external request fails."""
    errors = []

    def check_message(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    with browser.new_context(base_url=server.address) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", check_message)
        page.on(
            "request",
            lambda request: request.url.startswith(server.address) or errors.append(request),
        )
        page.clock.install()
        page.goto(f"/?token={SECRET}")
        yield page
    assert errors == [], errors


def refresh_until(page, condition):
    """Advance the page's clock, which triggers refreshes, until `condition` is true."""
    wait_until(lambda: page.clock.fast_forward(2500) or condition())


def perform_action(page, label, expected_notice, within=None):
    """Click the button `label`, confirm if it opens a dialog, and wait for the notice."""
    (within or page).get_by_role("button", name=label, exact=True).click()
    if label.endswith("…"):
        page.get_by_role("alertdialog").get_by_role("button", name=label[:-1]).click()
    expect(page.locator("#notice")).to_contain_text(expected_notice)
    # Ends the delay before the page accepts another click.
    page.locator(".click-guard").evaluate("guard => guard.remove()")


def assert_page_fits(page):
    """Assert that users' markup is text, and that nothing is wider than the viewport."""
    assert page.locator("main img, main script").count() == 0, page.url
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url
    clipped_count = page.locator(".card:has(> table)").evaluate_all(
        "cards => cards.filter(card => card.scrollWidth > card.clientWidth).length"
    )
    assert clipped_count == 0, page.url
