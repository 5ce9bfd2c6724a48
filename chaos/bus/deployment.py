"""The deployed configuration of a system, which its processes read when they start."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Deployment:
    has_bus: bool = True
    # Its workers wait at startup while this is set.
    is_stopped: bool = False
    # The name of a second subscriber, and the pattern that it subscribes to.
    extra_subscriber: str | None = None
    extra_pattern: str = ""


def read_deployment(directory: Path, system: str) -> Deployment:
    path = directory / f"{system}.deployment"
    return Deployment(**json.loads(path.read_text())) if path.exists() else Deployment()


def write_deployment(directory: Path, system: str, deployment: Deployment) -> None:
    temporary_path = directory / f"{system}.deployment.new"
    temporary_path.write_text(json.dumps(asdict(deployment)))
    temporary_path.replace(directory / f"{system}.deployment")
