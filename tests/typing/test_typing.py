"""mypy and Pyright accept the examples, and reject each invalid call in usage.py."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.docs.pages import ROOT

# Reading the frameworks' own types takes most of the time.
pytestmark = pytest.mark.timeout(600)

# That example is a project of its own, whose package is imported from there.
DJANGO_PROJECT = "examples/django_shop"
PYRIGHT_CONFIG = {
    "include": ["usage.py", "workflow_usage.py", "examples"],
    "extraPaths": [DJANGO_PROJECT],
    "reportUnnecessaryTypeIgnoreComment": "error",
}


@pytest.fixture
def run_checker(project):
    for name in ("usage.py", "workflow_usage.py"):
        shutil.copy(Path(__file__).with_name(name), project.directory)
    shutil.copytree(ROOT / "examples", project.directory / "examples")

    def run_checker(*arguments):
        checker = project.start_python("-m", *arguments)
        assert checker.wait() == 0, checker.output

    return run_checker


def test_mypy_accepts_valid_calls_and_rejects_invalid_calls(project, run_checker):
    project.environment["MYPYPATH"] = DJANGO_PROJECT
    options = ["--strict", "--explicit-package-bases", "--cache-dir=/dev/null"]
    run_checker("mypy", *options, *PYRIGHT_CONFIG["include"])


def test_pyright_accepts_valid_calls_and_rejects_invalid_calls(project, run_checker):
    project.write_file("pyrightconfig.json", json.dumps(PYRIGHT_CONFIG))
    # Otherwise its launcher checks the network for a newer version.
    project.environment["PYRIGHT_PYTHON_IGNORE_WARNINGS"] = "1"
    run_checker("pyright", "--warnings", "--pythonpath", sys.executable)
