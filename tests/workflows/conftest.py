"""Most workflow tests run in a sandbox on each store, so they share one PostgreSQL database."""

import pytest

from sendoff.testing import Sandbox
from tests.support.latch import latch  # noqa: F401
from tests.transactions.conftest import reused_database  # noqa: F401


@pytest.fixture
def url(store, tmp_path, request):
    if store == "postgres":
        is_shared = "sandbox" in request.fixturenames
        return request.getfixturevalue("reused_database" if is_shared else "postgres_url")
    return "memory://" if store == "memory" else f"sqlite:///{tmp_path}/jobs.db"


@pytest.fixture
def sandbox(app, url):
    with Sandbox(app, url) as sandbox:
        yield sandbox
