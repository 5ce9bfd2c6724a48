"""One server and one browser serve all the tests. Each test gives the server an app of its own."""

import httpx
import pytest

from sendoff.dashboard import Dashboard, Token
from tests.dashboard.browser import launch_browser, open_page, run_server
from tests.dashboard.fixtures import BEARER, SECRET
from tests.support.latch import latch  # noqa: F401


@pytest.fixture(scope="package")
def server():
    with run_server() as server:
        yield server


@pytest.fixture
def client(server, app):
    """An HTTP client that is authenticated to a dashboard of `app`."""
    server.site = Dashboard(app, auth=Token(SECRET))
    # Loading certificates takes longer than most tests, and plain HTTP needs none.
    with httpx.Client(base_url=server.address, headers=BEARER, verify=False) as client:
        yield client


# Not for the session, because other packages' tests start event loops in the main thread.
@pytest.fixture(scope="package")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, server, client):
    with open_page(browser, server) as page:
        yield page
