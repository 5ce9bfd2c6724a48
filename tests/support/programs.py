"""A temporary project directory and the subprocesses that run in it."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress


class Program(subprocess.Popen):
    """A subprocess in its own process group, with stdout and stderr redirected to `log`."""

    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as stream:
            super().__init__(command, stdout=stream, stderr=stream, process_group=0, **options)

    @property
    def output(self):
        return self._log.read_text()

    def signal_group(self, signal_number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal_number)


class Project:
    def __init__(self, directory):
        self.directory = directory
        self.environment = {key: value for key, value in os.environ.items() if key != "SENDOFF_URL"}
        self._programs = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for program in self._programs:
            if program.returncode is None:
                program.signal_group(signal.SIGKILL)
            program.wait()
            # Shown only if the test failed.
            print(f"--- {program.args[1:]}\n{program.output[-5000:]}")

    def use_store(self, url):
        """Set SENDOFF_URL to `url` for the project's subprocesses."""
        self.environment["SENDOFF_URL"] = url

    def write_file(self, name, source):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def read_lines(self, name):
        path = self.directory / name
        return path.read_text().splitlines() if path.exists() else []

    def run_python(self, *arguments, **options):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.directory,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=90,
            **options,
        )

    def run_sendoff(self, *arguments, **options):
        return self.run_python("-P", "-m", "sendoff", *arguments, **options)

    def start_python(self, *arguments):
        log = self.directory / f"program-{len(self._programs)}.log"
        command = [sys.executable, *map(str, arguments)]
        self._programs.append(Program(command, log, cwd=self.directory, env=self.environment))
        return self._programs[-1]

    def start_sendoff(self, *arguments):
        return self.start_python("-P", "-m", "sendoff", *arguments)
