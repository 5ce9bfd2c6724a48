"""Runs a page's examples in one shell and one Python interpreter."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.docs.pages import matches_output
from tests.support.waiting import wait_until

# Each interpreter reads a path from stdin, runs that file, and writes a `.status` file beside it.
SHELL = 'while read -r -u 3 step; do . "$step" >>"$step.out" 2>&1; echo $? >"$step.status"; done'
INTERPRETERS = {
    "sh": ["bash", "-o", "pipefail", "-c", f"exec 3<&0 </dev/null; {SHELL}"],
    "python": [sys.executable, "-u", "-c", Path(__file__).with_name("interpreter.py").read_text()],
}
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


class ExampleRunner:
    def __init__(self, directory, step_directory):
        self._directory = directory
        self._step_directory = step_directory
        self._interpreters = {}
        self._step_count = 0
        self._output = ""

    def close(self):
        for interpreter in self._interpreters.values():
            with suppress(ProcessLookupError):
                os.killpg(interpreter.pid, signal.SIGKILL)
            interpreter.communicate()

    def run_block(self, block):
        if title := re.fullmatch(r'title="(.+)"', block.label):
            (self._directory / title[1]).write_text(block.code)
        elif block.label == "output":
            self._assert_output(block, block.code)
        elif block.language == "python":
            self._run(block, "python", block.code)
        elif block.language == "sh":
            self._run(block, "sh", f"trap 'trap - ERR; return 1' ERR\n{block.code}\ntrap - ERR")
        elif block.language == "console":
            assert block.code.startswith("$ "), f"{block.location} must start with a command"
            for command, expected in COMMAND.findall(block.code):
                self._run(
                    block,
                    "sh",
                    command,
                    expects_failure=bool(re.search(r"(?m)^sendoff: ", expected)),
                )
                self._assert_output(block, expected)

    def _assert_output(self, block, expected):
        assert matches_output(expected, self._output), (
            f"{block.location} shows:\n{expected}\nbut the example printed:\n{self._output}"
        )

    def _run(self, block, language, code, expects_failure=False):
        self._step_count += 1
        step = self._step_directory / str(self._step_count)
        step.write_text(code)
        interpreter = self._interpreters.get(language) or self._start(language)
        print(step, file=interpreter.stdin, flush=True)
        status = step.with_suffix(".status")
        status.touch()
        wait_until(lambda: status.read_text() or interpreter.poll() is not None, timeout=90)
        self._output = step.with_suffix(".out").read_text()
        assert status.read_text() and bool(int(status.read_text())) == expects_failure, (
            f"{block.location} {'should fail' if expects_failure else 'failed'}:\n"
            f"{code}\n{self._output}"
        )

    def _start(self, language):
        environment = {key: value for key, value in os.environ.items() if key != "SENDOFF_URL"}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._interpreters[language] = subprocess.Popen(
            INTERPRETERS[language],
            cwd=self._directory,
            env=environment,
            stdin=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        return self._interpreters[language]
