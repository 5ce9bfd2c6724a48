"""One line of the table: Sendoff's trial, the reference trial, and the target."""

from dataclasses import dataclass

from benchmarks.trials import Trial


@dataclass(frozen=True)
class Target:
    """The limit that a comparison's ratio must meet: a minimum, or with `at_most` a maximum."""

    bound: float
    at_most: bool = False
    # The bound applies to Sendoff's own value instead of to the ratio.
    absolute: bool = False

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound


@dataclass(frozen=True)
class Comparison:
    """Compares `metric` of Sendoff's `trial` with that of the `reference` trial."""

    title: str
    trial: Trial
    reference: Trial
    target: Target | None = None
    metric: str = "jobs/s"
    # Names the reference when it is Sendoff itself under other conditions.
    reference_label: str | None = None
