"""Runs a command on a pseudo-terminal."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

HIDE_CURSOR = "\x1b[?25l"
SHOW_CURSOR = "\x1b[?25h"


def run_on_terminal(project, *arguments, columns=80):
    """Return the exit code and the terminal output of a command."""
    primary_fd, secondary_fd = pty.openpty()
    environment = project.environment | {"TERM": "xterm", "COLUMNS": str(columns)}
    command = [sys.executable, "-P", "-m", "sendoff", *arguments]
    streams = {"stdin": secondary_fd, "stdout": secondary_fd, "stderr": secondary_fd}
    with subprocess.Popen(command, cwd=project.directory, env=environment, **streams) as process:
        os.close(secondary_fd)
        output = b""
        # Linux reports the end of a terminal's output as an error.
        with suppress(OSError):
            while chunk := os.read(primary_fd, 65536):
                output += chunk
    os.close(primary_fd)
    return process.returncode, output.decode()


def strip_styles(output):
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output)
