"""The interface of the services that a worker runs in addition to jobs."""

import threading
from abc import ABC, abstractmethod


class BackgroundService(ABC):
    """Work that a worker runs in a dedicated thread, such as routing messages."""

    @abstractmethod
    def run(self, stopped: threading.Event) -> None:
        """Run the service. Return soon after `stopped` is set and `notify` is called."""

    @abstractmethod
    def notify(self) -> None:
        """Wake the service, because there may be new work."""

    @abstractmethod
    def process_pending(self) -> bool:
        """Process due work during a drain. Return whether more work or new jobs may exist."""

    def wait_until_started(self) -> None:  # noqa: B027
        """Block the worker's startup briefly, if later code may depend on this service."""

    def flush(self) -> None:  # noqa: B027
        """Write buffered state. Called at shutdown, after the last outcome is stored."""
