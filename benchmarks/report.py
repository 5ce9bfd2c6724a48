"""Formats the results as Markdown tables."""

import os
import platform
from collections.abc import Iterable
from importlib.metadata import version

from benchmarks.comparison import Comparison, Target
from benchmarks.subjects import SUBJECTS, graphile
from benchmarks.trials import Results, Trial

FIGURES_HEADER = """\
| Workload | Sendoff | Compared with | Its result | Ratio |
|---|--:|---|--:|--:|"""
TARGETS_HEADER = """\
| Workload | Compared with | Target | Met |
|---|---|--:|---|"""
EMPTY_CELL = "-"
TIMES = "\N{MULTIPLICATION SIGN}"


def format_figures(
    comparisons: Iterable[Comparison], results: Results, repeats: int, scale: float
) -> str:
    """Return the table of measured values and ratios, followed by the run's conditions."""
    lines = [FIGURES_HEADER]
    for comparison in comparisons:
        value, reference_value, ratio = _get_values(comparison, results)
        title, reference_label = _get_labels(comparison)
        cells = [
            title,
            _format_cell(value, comparison.trial, results),
            reference_label,
            _format_cell(reference_value, comparison.reference, results),
            EMPTY_CELL if ratio is None else f"{ratio:.2f}{TIMES}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", _format_conditions(results, repeats, scale)])


def format_targets(comparisons: Iterable[Comparison], results: Results) -> str:
    """Return the table of the comparisons that have a target, and whether each is met."""
    lines = [TARGETS_HEADER]
    for comparison in comparisons:
        if target := comparison.target:
            value, _, ratio = _get_values(comparison, results)
            target_cells = _format_target(target, value if target.absolute else ratio)
            lines.append(f"| {' | '.join([*_get_labels(comparison), *target_cells])} |")
    return "\n".join(lines)


def _get_labels(comparison: Comparison) -> tuple[str, str]:
    """Return the workload's title and the name of what it is compared with."""
    reference_label = comparison.reference_label or SUBJECTS[comparison.reference.config.subject]
    return f"{comparison.title} ({comparison.metric})", reference_label


def _get_values(
    comparison: Comparison, results: Results
) -> tuple[float | None, float | None, float | None]:
    """Return Sendoff's median, the reference's median and their ratio."""
    value = results.get_median(comparison.trial, comparison.metric)
    reference_value = results.get_median(comparison.reference, comparison.metric)
    ratio = value / reference_value if value is not None and reference_value else None
    return value, reference_value, ratio


def _format_cell(value: float | None, trial: Trial, results: Results) -> str:
    if value is None:
        return "failed" if trial in results.failed else EMPTY_CELL
    return format_value(value)


def format_value(value: float) -> str:
    """Format `value` with three significant digits, the most that repeats agree on."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def _format_target(target: Target, value: float | None) -> tuple[str, str]:
    target_text = (
        f"{'≤' if target.at_most else '≥'} {target.bound:g}{'' if target.absolute else TIMES}"
    )
    if value is None:
        return target_text, EMPTY_CELL
    return target_text, "yes" if target.is_met(value) else "**no**"


def _format_conditions(results: Results, repeats: int, scale: float) -> str:
    measured = sorted({trial.config.subject for trial in results.samples})
    conditions = [
        f"Medians of {repeats}" + ("" if scale == 1 else f" at {scale:g} of the usual size"),
        f"{os.process_cpu_count()} {platform.machine()} cores",
        f"Python {platform.python_version()}",
        *(
            f"{SUBJECTS[name]} {graphile.get_version() if name == 'graphile' else version(name)}"
            for name in measured
        ),
    ]
    return "; ".join(conditions) + "."
