from contextlib import closing

import pytest

import sendoff
from sendoff.testing import Sandbox
from tests.support.clock import START


@pytest.fixture(scope="package")
def test_database(postgres):
    """A PostgreSQL database that all sandboxes share, so that each must empty it first."""
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def sandbox_url(store, tmp_path, request):
    if store == "postgres":
        return request.getfixturevalue("test_database")
    return None if store == "memory" else f"sqlite:///{tmp_path}/test.db"


@pytest.fixture
def shop(tmp_path):
    """An App with a production URL. A sandbox must never open that store."""
    with closing(sendoff.App(f"sqlite:///{tmp_path}/production.db")) as app:
        yield app


@pytest.fixture
def sandbox(shop, sandbox_url, tmp_path):
    with Sandbox(shop, sandbox_url, start=START) as sandbox:
        yield sandbox
    assert not (tmp_path / "production.db").exists()
