"""Fixtures that run commands in the test's process, in an empty directory."""

import json
import shlex
import sys
from typing import NamedTuple

import pytest

import sendoff
from sendoff.cli.main import main

SHOP_SOURCE = """
    import sendoff

    app = sendoff.App()

    @app.task(queue="mail", priority=3)
    def confirm(user: int) -> None:
        print("confirmed", user)
"""


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def text(self):
        assert self.status == 0, self.err
        return self.out

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error_line(self):
        """The single line that a failed command prints to standard error."""
        assert self.status in (1, 2), self
        [line] = self.err.splitlines()
        assert line.startswith("sendoff: ")
        return line


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for variable in ("SENDOFF_URL", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_cli(line, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["sendoff", *shlex.split(line), *map(str, arguments)])
        try:
            main()
        except SystemExit as exit:
            return CommandResult(exit.code, *capsys.readouterr())
        return CommandResult(0, *capsys.readouterr())

    yield run_cli
    if shop := sys.modules.pop("shop", None):
        shop.app.close()


@pytest.fixture
def shop(app, url, run_cli, monkeypatch):
    """An App whose store exists, and is the one that the commands use."""
    monkeypatch.setenv("SENDOFF_URL", url)
    app.status()
    return app


@pytest.fixture
def shop_module(project):
    project.write_file("shop.py", SHOP_SOURCE)


@pytest.fixture
def confirm(shop):
    """A task whose job is dead at once if it is given an error to raise."""

    @shop.task(name="shop.confirm", queue="mail", retry=sendoff.Retry(attempts=1))
    def confirm(user: int, error: str = "") -> None:
        if error:
            raise ValueError(error)

    return confirm
