"""Run producers and workers under random faults, then check the recorded history."""

import argparse
import importlib
import pkgutil
import secrets
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from chaos import runs
from chaos.settings import Settings

RUNS = [module.name for module in pkgutil.iter_modules(runs.__path__)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    add = parser.add_argument
    add("runs", nargs="*", choices=RUNS, metavar="run", help="any of %(choices)s (default: all)")
    add("--seed", type=int, default=secrets.randbelow(1_000_000), help="default: random")
    add("--jobs", type=int, default=200_000, help="jobs to enqueue (default: %(default)s)")
    add("--faults", type=int, default=200, help="faults to inject (default: %(default)s)")
    add("--seconds", type=float, default=200, help="duration of the load (default: %(default)s)")
    add("--keep", action="store_true", help="keep the history and logs of a run that passes too")
    arguments = parser.parse_args()
    if min(arguments.jobs, arguments.faults, arguments.seconds) <= 0:
        parser.error("--jobs, --faults and --seconds must be above zero")
    return arguments


def execute_run(name: str, arguments: argparse.Namespace) -> bool:
    directory = Path(tempfile.mkdtemp(prefix=f"sendoff-chaos-{name}-"))
    settings = Settings(
        directory, arguments.seed, arguments.jobs, arguments.faults, arguments.seconds
    )
    print(f"{name}: seed {settings.seed}, history and logs in {directory}", flush=True)
    started = time.monotonic()
    report = importlib.import_module(f"chaos.runs.{name}").run(settings)
    outcome = "passed" if report.passed else "FAILED"
    print(f"{report}\n{name}: {outcome} in {time.monotonic() - started:.0f} s\n", flush=True)
    if report.passed and not arguments.keep:
        shutil.rmtree(directory)
    return report.passed


def main() -> int:
    arguments = parse_arguments()
    # KeyboardInterrupt runs the cleanup that kills the run's processes, including stopped ones.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = [execute_run(name, arguments) for name in arguments.runs or RUNS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
