"""The base class of temporary servers: directory, port, user account and lifecycle."""

import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from harness.ports import find_free_port
from harness.processes import kill_with_children, wait_until

type Command = Sequence[str | Path]

WATCHDOG = Path(__file__).with_name("watchdog.py")


class Server(ABC):
    """Runs from entering its `with` block until leaving it, or until its owner dies."""

    port: int
    directory: Path
    stop_signal = signal.SIGTERM
    # Ends the server at once, with every process that it started.
    abort_signal = signal.SIGKILL
    _process: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def _prepare(self) -> Command:
        """Fill the empty directory, and return the command that runs the server."""

    @abstractmethod
    def _is_ready(self, process_id: int) -> bool:
        """Return whether the process `process_id` accepts connections."""

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self.directory = Path(
                tempfile.mkdtemp(prefix=f"sendoff-{type(self).__name__.lower()}-")
            )
            cleanup.callback(shutil.rmtree, self.directory, ignore_errors=True)
            if account := _get_unprivileged_account():
                os.chown(self.directory, account["user"], account["group"])
            watchdog = cleanup.enter_context(self._start_watchdog())
            cleanup.callback(watchdog.kill)
            cleanup.callback(self._terminate, self.abort_signal)
            self.port = find_free_port()
            self._command = self._prepare()
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def start(self, *, max_file_bytes: int | None = None) -> None:
        """Start on the same port as before, unless running, and wait until it is ready.

        Until it next starts, it can write no file past `max_file_bytes` bytes, as on a full disk.
        """
        if self._process is not None and self._process.poll() is None:
            return
        command = self._command
        if max_file_bytes is not None:
            command = ["sh", "-c", f'ulimit -f {max_file_bytes // 512}; exec "$@"', "sh", *command]
        process = self._process = self._spawn(command)
        self._process_file.write_text(str(process.pid))
        wait_until(
            lambda: process.poll() is not None or self._is_ready(process.pid),
            f"{type(self).__name__} to start",
        )
        if process.returncode is not None:
            self._reap_process()
            raise self._create_start_error(self._command)

    def stop(self) -> None:
        """Shut down cleanly, closing the clients' connections."""
        self._terminate(self.stop_signal)

    def kill(self) -> None:
        """Crash: SIGKILL the server and every process that it started."""
        if self._process is not None and self._process.poll() is None:
            kill_with_children(self._process.pid)
        self._reap_process()

    def log(self) -> str:
        return (self.directory / "server.log").read_text(errors="replace")

    @property
    def _process_file(self) -> Path:
        return self.directory / "server.pid"

    def _start_watchdog(self) -> subprocess.Popen[bytes]:
        arguments = [str(os.getpid()), self._process_file, self.abort_signal.name]
        return subprocess.Popen(
            [sys.executable, "-I", "-S", WATCHDOG, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _spawn(self, command: Command) -> subprocess.Popen[bytes]:
        with (self.directory / "server.log").open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self.directory,
                # The owner's PG* variables must not reach the server.
                env={"PATH": os.defpath, "LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C reaches only the owner, whose cleanup may still need the server.
                start_new_session=True,
                **_get_unprivileged_account(),
            )

    def _run(self, command: Command) -> None:
        """Run a preparatory command as the server's user."""
        with self._spawn(command) as process:
            if process.wait() != 0:
                raise self._create_start_error(command)

    def _terminate(self, signal_number: signal.Signals) -> None:
        if self._process is None:
            return
        self._process.send_signal(signal_number)
        try:
            self._process.wait(timeout=30)
        finally:
            self.kill()

    def _reap_process(self) -> None:
        self._process_file.unlink(missing_ok=True)
        if self._process is not None:
            self._process.wait()
        self._process = None

    def _create_start_error(self, command: Command) -> RuntimeError:
        return RuntimeError(f"{command[0]} failed; its log ends:\n{self.log()[-2000:]}")


def _get_unprivileged_account() -> dict[str, Any]:
    """Return Popen's arguments for dropping root, because these servers do not run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
