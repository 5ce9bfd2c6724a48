"""Finds installed programs, or raises an error with the installation command."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path


class MissingProgram(Exception):
    """A program that the harness needs is not installed."""


def find_program(name: str, *, install: str, also_in: Iterable[Path] = ()) -> Path:
    """Return the real path of a program, looking on PATH and then in `also_in`."""
    directories = [*os.get_exec_path(), *map(str, also_in)]
    path = shutil.which(name, path=os.pathsep.join(directories))
    if path is None:
        raise MissingProgram(f"{name} is not installed: run {install}")
    return Path(path).resolve()
