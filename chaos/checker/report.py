"""The statistics and property violations of a run."""

from dataclasses import dataclass

MAX_PRINTED_VIOLATIONS = 5


@dataclass(frozen=True)
class Report:
    # Event counts, which show whether the run exercised the properties.
    statistics: dict[str, int]
    # The violations of each property.
    violations: dict[str, list[str]]

    @property
    def passed(self) -> bool:
        return not any(self.violations.values())

    def __str__(self) -> str:
        lines = [f"{value:>11,}  {name}" for name, value in self.statistics.items()]
        for name, violations in self.violations.items():
            lines.append(f"{f'{len(violations):,} FAILED' if violations else 'holds':>11}  {name}")
            lines += [f"{'':>15}{violation}" for violation in violations[:MAX_PRINTED_VIOLATIONS]]
        return "\n".join(lines)
