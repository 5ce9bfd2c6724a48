"""Shared fixtures. A test that uses `url`, `app` or `clock` runs once on each store."""

import os

import pytest

import sendoff
from harness import MissingProgram, Postgres
from tests.support.clock import Clock
from tests.support.programs import Project
from tests.support.releases import RELEASE_0_1, extract_release

STORES = ("memory", "sqlite", "postgres")


def pytest_generate_tests(metafunc):
    if "store" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("stores")
        metafunc.parametrize("store", marker.args if marker else STORES)


def skip_if_program_is_missing():
    try:
        return (yield)
    except MissingProgram as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from skip_if_program_is_missing())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from skip_if_program_is_missing())


@pytest.fixture(scope="session")
def postgres():
    """The session's PostgreSQL server. A test that stops a server must start its own."""
    with Postgres({"fsync": "off"}) as server:
        yield server


@pytest.fixture(scope="session")
def release_0_1(tmp_path_factory):
    """A directory that, on PYTHONPATH, makes a process import release 0.1."""
    return extract_release(RELEASE_0_1, tmp_path_factory.mktemp("release"))


@pytest.fixture
def postgres_url(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def url(store, tmp_path, request):
    if store == "postgres":
        return request.getfixturevalue("postgres_url")
    return "memory://" if store == "memory" else f"sqlite:///{tmp_path}/jobs.db"


@pytest.fixture
def app(url):
    app = sendoff.App(url)
    yield app
    app.close()


@pytest.fixture
def clock(app, url):
    return Clock(app, url)


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project


@pytest.fixture
def calls():
    return []


@pytest.fixture
def record_call(app, calls):
    """A task that adds its argument to `calls`."""

    @app.task(name="note")
    def record_call(value: int | str) -> None:
        calls.append(value)

    return record_call
