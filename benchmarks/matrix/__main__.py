"""Time Sendoff alone for each entry point and workload, and print Markdown tables."""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.isolation import run_in_new_process
from benchmarks.matrix.cost import COST_CASES
from benchmarks.matrix.drivers import DRIVER_CASES
from benchmarks.matrix.job_workloads import JOB_WORKLOADS
from benchmarks.matrix.network_latency import NETWORK_LATENCY_CASES
from benchmarks.matrix.processes import PROCESS_CASES
from benchmarks.matrix.scale import BACKLOG_CASES, SLOW_HANDLER_CASES, measure_import_time
from benchmarks.page import write_section
from benchmarks.report import format_value
from benchmarks.trials import create_database
from benchmarks.workloads import Metrics
from harness import Postgres

type Cases = dict[str, Callable[[str, float], Metrics]]

TABLES: dict[str, Cases] = {
    "shapes": JOB_WORKLOADS | NETWORK_LATENCY_CASES,
    "drivers": DRIVER_CASES,
    "fleets": PROCESS_CASES,
    "backlogs": BACKLOG_CASES,
    "slow": SLOW_HANDLER_CASES,
    "cost": COST_CASES,
}


def measure_table(cases: Cases, server: Postgres, scale: float) -> Iterator[str]:
    rows: dict[str, Metrics] = {name: {} for name in cases}
    for store, database_server in ("PostgreSQL", server), ("SQLite", None):
        for name, case in cases.items():
            with create_database(database_server) as url:
                metrics = run_in_new_process(partial(case, url, scale))
            print(
                store,
                name,
                {key: format_value(value) for key, value in metrics.items()},
                file=sys.stderr,
            )
            rows[name] |= {f"{store} {metric}": value for metric, value in metrics.items()}
    columns = list(next(iter(rows.values())))
    yield f"| | {' | '.join(columns)} |"
    yield f"|---|{'--:|' * len(columns)}"
    for name, row in rows.items():
        cells = (format_value(row[column]) if column in row else "-" for column in columns)
        yield f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matrix", description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES, help="default: all")
    parser.add_argument("--only", default="", help="only the cases with this in their name")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply durations and backlogs")
    arguments = parser.parse_args()
    with Postgres() as server:
        for title in arguments.tables or TABLES:
            if cases := {
                name: case for name, case in TABLES[title].items() if arguments.only in name
            }:
                text = "\n".join(measure_table(cases, server, arguments.scale))
                if title == "slow":
                    text += f"\n\n`import sendoff` takes {measure_import_time():.0f} ms."
                print(text, end="\n\n")
                if not arguments.only and arguments.scale == 1:
                    write_section(title, text)


if __name__ == "__main__":
    main()
