"""Converts the queues' time series to SVG line charts in a 1,000 by 100 view box."""

from collections.abc import Callable, Iterator, Sequence
from math import floor, log10
from typing import NamedTuple

from sendoff.core.counters import QueueCounters
from sendoff.monitoring.capacity import MIN_OBSERVED_SECONDS
from sendoff.monitoring.formatting import format_precise_duration, format_rate
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.monitoring.timeseries import RESOLUTIONS, get_resolution

WIDTH, HEIGHT = 1000, 100
TIME_RANGES = {"10m": 600, "1h": 3600, "24h": 86400, "30d": 30 * 86400}
# An idle worker may skip one period. A longer gap means that no worker ran, and breaks the line.
MAX_GAP_PERIODS = 2


class ChartPoint(NamedTuple):
    """The sum of the selected queues in one period. Rates are counts divided by `duration`."""

    timestamp: float
    duration: float
    counters: QueueCounters
    depth: int
    lag: float


class Series(NamedTuple):
    """One line of a chart: its SVG path data, and its formatted value at each point."""

    name: str
    line_path: str
    area_path: str
    labels: list[str]


class Chart(NamedTuple):
    """The data with which a template draws one chart."""

    title: str
    unit: str
    series: list[Series]
    # The labels of the y axis, from top to bottom.
    ticks: list[str]
    x_positions: list[float]
    timestamps: list[int]


type _ValueGetter = Callable[[ChartPoint], float | None]


class _ChartSpec(NamedTuple):
    """A chart's title and unit, and the function that reads each of its series."""

    title: str
    unit: str
    value_getters: dict[str, _ValueGetter]
    is_duration: bool = False


def _create_rate_getter(field: str) -> _ValueGetter:
    return lambda point: getattr(point.counters, field) / point.duration


_CHARTS = (
    _ChartSpec(
        "Throughput",
        "jobs a second",
        {
            "arrived": _create_rate_getter("observed_arrivals"),
            "completed": _create_rate_getter("completions"),
            "failed": _create_rate_getter("failures"),
        },
    ),
    _ChartSpec("Depth", "unfinished jobs", {"depth": lambda point: point.depth}),
    _ChartSpec(
        "Wait and run time",
        "mean",
        {
            "wait": lambda point: point.counters.mean_wait,
            "run": lambda point: point.counters.mean_run,
        },
        is_duration=True,
    ),
    _ChartSpec(
        "Lag", "age of the oldest due job", {"lag": lambda point: point.lag}, is_duration=True
    ),
)
_LOSS_CHART = _ChartSpec(
    "Losses",
    "jobs a second",
    {field: _create_rate_getter(field) for field in ("dead", "shed", "refused")},
)
_SPARKLINE = _ChartSpec("", "", {"completed": _create_rate_getter("completions")})


class ChartBuilder:
    """Builds charts of the sum of `queues` over the last `duration` seconds."""

    def __init__(self, snapshot: StoreSnapshot, duration: int, queues: Sequence[str]) -> None:
        self._now, self._duration = snapshot.now, duration
        self._resolution, self._periods = get_resolution(duration), snapshot.read_periods(duration)
        self._queues = queues

    def build_charts(self, *, include_losses: bool) -> list[Chart]:
        """Return the standard charts. `include_losses` adds one of dead, shed and refused jobs."""
        points = list(self._aggregate_points(self._queues))
        specs = (*_CHARTS, _LOSS_CHART) if include_losses else _CHARTS
        return [self._build_chart(points, spec) for spec in specs]

    def build_sparkline(self, queue: str) -> Series:
        """Return the completion rate of `queue`, for a table row."""
        return self._build_chart(list(self._aggregate_points([queue])), _SPARKLINE).series[0]

    def _aggregate_points(self, queues: Sequence[str]) -> Iterator[ChartPoint]:
        for period in self._periods:
            points = [period.queues[name] for name in queues if name in period.queues]
            end = min(period.start + self._resolution, self._now)
            duration = end - period.start
            if self._resolution == min(RESOLUTIONS):
                # Reports span the boundaries of these periods, so dividing by the period's length
                # would make a constant rate fluctuate.
                duration = max((point.counters.observed_seconds for point in points), default=0)
            if points and duration >= MIN_OBSERVED_SECONDS:
                counters = sum((point.counters for point in points[1:]), points[0].counters)
                depth = sum(point.depth for point in points)
                yield ChartPoint(end, duration, counters, depth, max(point.lag for point in points))

    def _build_chart(self, points: list[ChartPoint], spec: _ChartSpec) -> Chart:
        format_value = format_precise_duration if spec.is_duration else format_rate
        values_by_name = {
            name: list(map(get_value, points)) for name, get_value in spec.value_getters.items()
        }
        max_value = max(
            (value or 0 for values in values_by_name.values() for value in values), default=0
        )
        y_max = _round_up_duration(max_value) if spec.is_duration else _round_up(max_value or 2)
        x_positions = [
            round(WIDTH * (1 - (self._now - point.timestamp) / self._duration), 1)
            for point in points
        ]
        series = [
            Series(
                name,
                *self._build_paths(x_positions, values, y_max),
                ["\N{EN DASH}" if value is None else format_value(value) for value in values],
            )
            for name, values in values_by_name.items()
        ]
        ticks = [format_value(value).replace(".0 ", " ") for value in (y_max, y_max / 2)]
        timestamps = [int(point.timestamp) for point in points]
        return Chart(spec.title, spec.unit, series, [*ticks, "0"], x_positions, timestamps)

    def _build_paths(
        self, x_positions: list[float], values: list[float | None], y_max: float
    ) -> tuple[str, str]:
        """Return the SVG path data of a line, and of the area below it."""
        max_gap = WIDTH * (MAX_GAP_PERIODS + 0.5) * self._resolution / self._duration
        segments: list[list[tuple[float, float]]] = []
        for x, value in zip(x_positions, values, strict=True):
            if value is not None:
                if not segments or x - segments[-1][-1][0] > max_gap:
                    segments.append([])
                segments[-1].append((x, round(HEIGHT * (1 - max(value / y_max, 0)), 1)))
        # The zero-length line "h0" renders a segment of one point as a dot.
        lines = ["M" + " ".join(f"{x:g},{y:g}" for x, y in segment) + "h0" for segment in segments]
        areas = (
            f"{line}V{HEIGHT}H{segment[0][0]:g}Z"
            for line, segment in zip(lines, segments, strict=True)
        )
        return "".join(lines), "".join(areas)


def _round_up(value: float) -> float:
    """Round `value` up to an axis maximum whose half is also a round number."""
    power = 10.0 ** floor(log10(value))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10) if step * power >= value)


def _round_up_duration(seconds: float) -> float:
    unit_seconds = next((unit for unit in (86400, 3600, 60) if seconds > 3 * unit), 1)
    return unit_seconds * _round_up(seconds / unit_seconds or 1)
