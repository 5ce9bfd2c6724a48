"""`sendoff doctor`: prints the results of the health checks."""

import sys

from msgspec.structs import asdict
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from sendoff.cli.connection import (
    open_existing_store,
)
from sendoff.cli.options import AsJson, Url
from sendoff.cli.output import print_json
from sendoff.core.text import escape_control_characters
from sendoff.errors import Error
from sendoff.monitoring.checks.finding import Finding
from sendoff.monitoring.doctor import Diagnosis, diagnose
from sendoff.monitoring.snapshot import StoreSnapshot

# The Nagios convention, which monitoring systems expect.
EXIT_CODES = {"healthy": 0, "warning": 1, "critical": 2}
_SEVERITY_STYLES = {"warning": "bold yellow", "critical": "bold red"}


def run_doctor(*, url: Url = None, as_json: AsJson = False) -> None:
    """Check the store's health and capacity. Exits with 1 for a warning, and 2 if critical."""
    try:
        diagnosis = diagnose(StoreSnapshot(open_existing_store(url)))
    except Error as error:  # `main` would exit with 1, which means a warning.
        remedy = "Check the URL, and that the database is up and has this version's schema"
        finding = Finding("store", "critical", str(error), remedy)
        print_json({"status": "critical", "findings": [finding]}) if as_json else _print_finding(
            finding
        )
        sys.exit(EXIT_CODES["critical"])
    if as_json:
        print_json({"status": diagnosis.status} | asdict(diagnosis))
    else:
        _print_diagnosis(diagnosis)
    sys.stdout.flush()
    sys.exit(EXIT_CODES[diagnosis.status])


def _print_diagnosis(diagnosis: Diagnosis) -> None:
    for finding in diagnosis.findings:
        _print_finding(finding)
    if not diagnosis.findings:
        _print_section("Healthy", "bold green", ["No problems were found."])
    if diagnosis.capacity:
        lines = [
            f'Queue "{estimate.queue}": {estimate.summary}.' for estimate in diagnosis.capacity
        ]
        _print_section("Capacity", "bold", lines)
    if diagnosis.backend.advice == "stay":
        _print_section("Backend", "bold", [diagnosis.backend.summary])


def _print_finding(finding: Finding) -> None:
    title = f"{finding.severity.capitalize()}: {finding.check}"
    _print_section(
        title, _SEVERITY_STYLES[finding.severity], [f"{finding.evidence}.", f"{finding.remedy}."]
    )


def _print_section(title: str, style: str, lines: list[str]) -> None:
    console = Console()
    console.print(Text(title, style))
    for line in map(escape_control_characters, lines):
        if console.is_terminal:
            console.print(Padding(Text(line), (0, 0, 0, 2), expand=False))
        else:
            print(f"  {line}")
