"""Factories, durations and sizes on the command line."""

import re
from inspect import signature

import pytest

import sendoff
from sendoff.cli.worker import worker
from tests.docs.pages import ROOT

FACTORIES = """
import sendoff


def create_app():
    app = sendoff.App("sqlite:///shop.db")
    app.task(lambda: None, name="work")
    return app


app = create_app()


def create_site():
    return {}


def create_with_settings(settings): ...


async def create_async(): ...
"""


@pytest.fixture(autouse=True)
def write_factories(run_cli, tmp_path):
    (tmp_path / "shop.py").write_text(FACTORIES)


@pytest.mark.parametrize(("delay", "seconds"), [("90", 90), ("30s", 30), ("5m", 300), ("2h", 7200)])
def test_command_takes_a_factory_and_a_duration_with_a_unit(run_cli, delay, seconds):
    assert run_cli(f"enqueue work --app 'shop:create_app()' --delay {delay}").status == 0
    (job,) = sendoff.App("sqlite:///shop.db").jobs()
    assert job.due_at - job.created_at == pytest.approx(seconds, abs=0.01)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("shop:create_app", "write 'shop:create_app()'"),
        ("shop:create_site()", "returned an object of type dict"),
        ("shop:create_async()", "name a sync function"),
        ("shop:missing()", "is not a factory"),
        ("shop:create_with_settings()", "missing 1 required positional argument"),
    ],
)
def test_invalid_factory_is_refused(run_cli, target, message):
    result = run_cli(f"enqueue work --app '{target}'")
    assert result.status == 1
    assert message in result.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("MAX_MEMORY", "512", "a size with a unit"),
        ("MAX_MEMORY", "512KiB", "--max-memory"),
        ("MAX_JOBS_PER_PROCESS", "0", "--max-jobs-per-process"),
        ("GRACE", "5 minutes", "is not a duration"),
        ("METRICS_PORT", "tcp://10.0.0.1:9464", "SENDOFF_METRICS_PORT"),
    ],
)
def test_invalid_variable_is_refused(run_cli, monkeypatch, variable, value, message):
    monkeypatch.setenv(f"SENDOFF_{variable}", value)
    assert message in run_cli("worker shop:app").error_line


def test_kubernetes_example_sets_only_variables_that_the_worker_reads():
    names = re.findall(r"SENDOFF_(\w+)", (ROOT / "examples/kubernetes.yml").read_text())
    assert {name.lower() for name in names} - {*signature(worker).parameters} == {"app", "url"}
