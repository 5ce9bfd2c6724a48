"""The source of earlier releases, taken from the repository's history."""

import compileall
import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness.programs import find_program

RELEASE_0_1 = "31d97c9"
REPOSITORY_ROOT = Path(__file__).parents[2]


def extract_release(commit, output_directory):
    """Extract the package at `commit`, and return the directory to put on PYTHONPATH."""
    command = [find_program("git", install="`apt install git`"), "archive", commit, "src"]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True)
    if result.returncode:
        pytest.skip(f"commit {commit} is not in this checkout: run `git fetch --unshallow`")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        archive.extractall(output_directory)
    compileall.compile_dir(output_directory, quiet=1)
    return output_directory / "src"
