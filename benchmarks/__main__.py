"""Measure Sendoff and its peers side by side, and print Markdown tables.

A whole run also writes the tables and the chart into the documentation.
"""

import argparse
import sys

from benchmarks.chart import render_chart
from benchmarks.page import CHART, write_section
from benchmarks.report import format_figures, format_targets
from benchmarks.rows import CHARTED_ROWS, ROWS
from benchmarks.subjects import SUBJECTS
from benchmarks.trials import run_trials


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", choices=ROWS, metavar="row", help="any of %(choices)s (default: all)"
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="report the median of this many (default: 3)"
    )
    parser.add_argument(
        "--only", action="append", choices=SUBJECTS, help="run only this subject; repeatable"
    )
    parser.add_argument(
        "--scale",
        type=float,
        default=1.0,
        help="multiply durations and backlogs, such as by 0.1 for a short run (default: 1)",
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1 or arguments.scale <= 0:
        parser.error("--repeats and --scale must be above zero")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    comparisons = [comparison for row in arguments.rows or ROWS for comparison in ROWS[row]]
    trials = [
        trial
        for comparison in comparisons
        for trial in (comparison.trial, comparison.reference)
        if trial.config.subject in (arguments.only or SUBJECTS)
    ]
    results = run_trials(trials, arguments.repeats, arguments.scale)
    figures = format_figures(comparisons, results, arguments.repeats, arguments.scale)
    targets = format_targets(comparisons, results)
    print(figures, targets, sep="\n\n")
    if not (arguments.rows or arguments.only or results.failed) and arguments.scale == 1:
        write_section("peers", figures)
        write_section("targets", targets)
        CHART.write_text(
            render_chart([comparison for row in CHARTED_ROWS for comparison in ROWS[row]], results)
        )
    return 1 if results.failed else 0


if __name__ == "__main__":
    sys.exit(main())
