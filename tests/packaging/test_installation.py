"""The package installed from a wheel or from Git, outside the checkout and with no extras."""

import os
import shutil
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest

from harness.programs import find_program

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src" / "sendoff"

# Building and installing fetch from the package index, which can be slow.
pytestmark = pytest.mark.timeout(600)


def run_command(*command, cwd, check=True):
    excluded_prefixes = ("PYTHONPATH", "SENDOFF_URL", "GIT_")
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(excluded_prefixes)
    }
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and process.returncode), process.stdout + process.stderr
    return process


def create_environment(requirement, directory):
    """Create a virtual environment in `directory` with only `requirement` and its dependencies."""
    run_command(sys.executable, "-m", "venv", "--without-pip", directory, cwd=directory)
    pip = (sys.executable, "-m", "pip", "--python", directory / "bin" / "python")
    run_command(*pip, "install", "--no-compile", requirement, cwd=directory)
    return directory


def list_package_files(package):
    files = (path for path in package.rglob("*") if path.suffix in (".py", ".sql", ".typed"))
    return {path.relative_to(package).as_posix() for path in files}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the working tree's package, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("checkout")
    shutil.copytree(SOURCE, directory / "src" / "sendoff")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    settings = ("user.name=Test", "user.email=test@example.com", "commit.gpgsign=false")
    program = find_program("git", install="`apt install git`")
    git = (program, *(argument for setting in settings for argument in ("-c", setting)))
    for arguments in (["init"], ["add", "."], ["commit", "--message=Snapshot"]):
        run_command(*git, *arguments, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel_installation(checkout, tmp_path_factory):
    dist_directory = tmp_path_factory.mktemp("built")
    # This builds the wheel from the source distribution, and so tests that as well.
    run_command(
        sys.executable, "-m", "build", "--outdir", dist_directory, checkout, cwd=dist_directory
    )
    [wheel] = dist_directory.glob("*.whl")
    return create_environment(wheel, tmp_path_factory.mktemp("from_wheel"))


@pytest.fixture(scope="module")
def git_installation(checkout, tmp_path_factory):
    return create_environment(f"git+{checkout.as_uri()}", tmp_path_factory.mktemp("from_git"))


@pytest.fixture(params=["wheel_installation", "git_installation"])
def installation(request):
    return request.getfixturevalue(request.param)


def test_every_module_and_sql_file_is_shipped_with_the_type_marker(installation, checkout):
    [package] = installation.glob("lib/*/site-packages/sendoff")
    shipped = list_package_files(package)
    assert shipped == list_package_files(checkout / "src" / "sendoff")
    assert {"py.typed", "stores/postgres/migrations/0001_initial.sql"} <= shipped


def test_job_is_enqueued_and_run_with_no_extras(installation, tmp_path):
    source = """
        import sendoff

        app = sendoff.App()

        @app.task
        def greet(name: str) -> None:
            print("hello", name, sendoff.__file__)

        if __name__ == "__main__":
            greet.enqueue("Ada")
    """
    (tmp_path / "shop.py").write_text(textwrap.dedent(source))
    run_command(installation / "bin/python", "shop.py", cwd=tmp_path)
    worker = run_command(
        installation / "bin/sendoff", "worker", "shop:app", "--drain", cwd=tmp_path
    )
    assert worker.stdout.startswith(f"hello Ada {installation}")


def test_demo_runs_with_no_extras(wheel_installation, tmp_path):
    assert (
        "Nothing was lost."
        in run_command(wheel_installation / "bin/sendoff", "demo", cwd=tmp_path).stdout
    )


def test_version_and_postgres_sql_are_printed_with_no_extras(wheel_installation, tmp_path):
    sendoff = wheel_installation / "bin/sendoff"
    assert run_command(sendoff, "--version", cwd=tmp_path).stdout.strip() == version("sendoff")
    script = run_command(sendoff, "migrate", "--sql", "--url", "postgresql://", cwd=tmp_path).stdout
    assert "CREATE SCHEMA" in script


@pytest.mark.parametrize(
    ("command", "extra"),
    [("status --url postgresql:///shop", "postgres"), ("worker shop --reload", "reload")],
)
def test_missing_extra_is_named_in_one_line(wheel_installation, tmp_path, command, extra):
    process = run_command(
        wheel_installation / "bin/sendoff", *command.split(), cwd=tmp_path, check=False
    )
    [error_line] = process.stderr.splitlines()
    assert process.returncode == 1
    assert f"sendoff[{extra}]" in error_line


def test_import_loads_no_extra_and_no_command_line_library(tmp_path):
    # This uses the test environment, in which every extra is installed.
    program = "import sys, sendoff; sendoff.App(); print(*sys.modules)"
    modules = run_command(sys.executable, "-c", program, cwd=tmp_path).stdout.split()
    assert "sendoff" in modules
    assert not {"cyclopts", "rich", "psycopg", "watchfiles", "uvloop", "sqlalchemy"} & {*modules}
