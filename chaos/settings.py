"""The size of one run."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    # Receives the history and the logs.
    directory: Path
    seed: int
    jobs: int
    faults: int
    seconds: float

    @property
    def timeout(self) -> float:
        """The timeout of each phase of the run, in seconds."""
        return 120 + 2 * self.seconds
