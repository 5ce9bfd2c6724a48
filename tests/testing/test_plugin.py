"""The pytest plugin, loaded through the package's entry point."""

import pytest

pytest_plugins = ["pytester"]

TASKS = """
import sendoff

app = sendoff.App("sqlite:///production.db")

@app.task
def welcome(user: int): ...
"""
TESTS = """
import pytest
from tasks import welcome

@pytest.mark.parametrize("user", [1, 2])
def test_sees_only_its_own_job(sandbox, user):
    welcome.enqueue(user)
    assert [job.arguments for job in sandbox.enqueued(welcome)] == [{"user": user}]
    assert sandbox.run() == 1
"""
FIXTURES = """
import pytest
import tasks

@pytest.fixture
def sendoff_app():
    return tasks.app

@pytest.fixture
def sendoff_url():
    return "sqlite:///test.db"
"""


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    # Other packages' plugins would take most of the time.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(tasks=TASKS, test_shop=TESTS)
    return lambda *options: pytester.runpytest_inprocess("-p", "sendoff", *options)


def test_setting_names_the_app_and_each_test_gets_a_fresh_store(run_pytest, pytester):
    run_pytest("-o", "sendoff_app=tasks:app").assert_outcomes(passed=2)
    assert not list(pytester.path.glob("*.db"))


def test_fixtures_name_the_app_and_a_real_database(run_pytest, pytester):
    pytester.makeconftest(FIXTURES)
    run_pytest().assert_outcomes(passed=2)
    assert [path.name for path in pytester.path.glob("*.db")] == ["test.db"]


@pytest.mark.parametrize("target", ["", "tasks:welcome"])
def test_missing_app_error_names_the_setting(run_pytest, target):
    result = run_pytest("-o", f"sendoff_app={target}")
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(['*sendoff_app = "shop.tasks:app"*'])
