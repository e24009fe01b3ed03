"""The geometry of the charts, in percent of each plot. The templates draw it as SVG."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import ceil, floor, log10
from typing import NamedTuple

from gpu_attribution.blueprint.core.periods import HOUR
from gpu_attribution.blueprint.fleet.reliability.report import Day, Report
from gpu_attribution.blueprint.fleet.suspects.model import Survey
from gpu_attribution.blueprint.views import reliability_text
from gpu_attribution.blueprint.views.overview import FAILURE_OWNERS, Overview, Tally
from gpu_attribution.dashboard.rendering import OWNERS, amount, as_time, url

_MAX_AXIS_LABELS = 4


class ChartBar(NamedTuple):
    label: str
    # One for each series; empty where nothing is known.
    values: Sequence[float]
    link: str | None = None


@dataclass
class BarChart:
    """Stacked bars over time. `series` maps each CSS class to its name, from the bottom of a bar up."""

    title: str
    series: Mapping[str, str]
    bars: list[ChartBar]
    unit: str = ""
    # The sum of each series, if the legend shows it.
    totals: list[float] | None = None

    def __post_init__(self) -> None:
        self.top = _round_up(max((sum(bar.values) for bar in self.bars), default=0), whole=not self.unit)
        self.label_every = ceil(len(self.bars) / _MAX_AXIS_LABELS)

    def format(self, value: float) -> str:
        return reliability_text.format_number(value) + self.unit if self.unit else amount(value)

    def segments(self, bar: ChartBar) -> list[tuple[str, float, float]]:
        """The CSS class, the top edge and the height of each part of a bar that is not zero."""
        segments, edge = [], 100.0
        for style, value in zip(self.series, bar.values, strict=False):
            height = 100 * value / self.top
            edge -= height
            if value:
                segments.append((style, round(edge, 2), round(height, 2)))
        return segments


def failures_by_owner(figures: Overview, cluster: str | None) -> list[BarChart]:
    """The overview's two charts. Each bar links to its jobs."""
    series = {owner: OWNERS[owner] for owner in FAILURE_OWNERS} | {"unattributed": "Unknown or ambiguous"}
    span = figures.period.bar_seconds

    def chart(title: str, tally: Tally, unit: int) -> BarChart:
        bars = []
        for time in range(figures.since, figures.since + figures.period.bar_count * span, span):
            start, end = as_time(time), as_time(time + span)
            period = {"since": f"{start:%Y-%m-%dT%H:%M}", "until": f"{end:%Y-%m-%dT%H:%M}"}
            label = f"{start:%H}:00" if span == HOUR else _day_label(start)
            values = [tally.by_bar[time, owner] / unit for owner in series]
            bars.append(ChartBar(label, values, url("/jobs", state="not-succeeded", cluster=cluster, **period)))
        totals = [sum(values) for values in zip(*(bar.values for bar in bars), strict=True)]
        return BarChart(title, series, bars, totals=totals)

    return [
        chart("Failed jobs, by owner", figures.failures, 1),
        chart("GPU-hours in failed jobs, by owner", figures.gpu_seconds_lost, HOUR),
    ]


def interruptions(report: Report) -> BarChart:
    def values(day: Day) -> list[float]:
        other = day.interruptions - day.infrastructure_interruptions - day.unknown_interruptions
        return [day.infrastructure_interruptions, other, day.unknown_interruptions]

    series = {"hardware": "Infrastructure", "application": "Application and other", "unattributed": "Unknown"}
    return BarChart("Interruptions, by day", series, _daily_bars(report, values))


def unproductive(report: Report) -> BarChart:
    bars = _daily_bars(report, lambda day: [] if day.goodput is None else [100 - 100 * day.goodput])
    return BarChart("What goodput leaves out, by day", {"out": "Unproductive"}, bars, unit="%")


def unavailability(report: Report) -> BarChart:
    bars = _daily_bars(report, lambda day: [] if day.unavailability is None else [100 * day.unavailability])
    return BarChart("Node time out of service, by day", {"out": "Unavailable"}, bars, unit="%")


class RateAxis:
    """A logarithmic axis, in whole powers of ten, that holds the published interruption rates and ours."""

    def __init__(self, report: Report) -> None:
        values = []
        for published in report.published:
            values.append(published.per_day_per_8000_gpus)
            if ours := report.comparable_rate(published):
                values += filter(None, (ours.low, ours.high))
        self._low, self._high = floor(log10(min(values))), ceil(log10(max(values)))
        step = ceil((self._high - self._low) / _MAX_AXIS_LABELS)
        self.ticks = [10**power for power in range(self._low, self._high + 1, step)]

    def position(self, value: float | None) -> float:
        return round(100 * (log10(value) - self._low) / (self._high - self._low), 2) if value else 0


class DateAxis:
    """A linear axis over the period of a survey of suspects."""

    def __init__(self, survey: Survey) -> None:
        self._since, self._length = survey.since, survey.until - survey.since
        times = (self._since + self._length * (index + 0.5) / _MAX_AXIS_LABELS for index in range(_MAX_AXIS_LABELS))
        self.ticks = list(dict.fromkeys(time.replace(hour=0, minute=0, second=0, microsecond=0) for time in times))

    def position(self, time: datetime) -> float:
        return round(100 * min(max((time - self._since) / self._length, 0), 1), 2)


def _daily_bars(report: Report, values_of: Callable[[Day], list[float]]) -> list[ChartBar]:
    values = {day.time: values_of(day) for day in report.days}
    day_count = ceil((report.until - report.since) / timedelta(days=1))
    days = (report.since + timedelta(days=number) for number in range(day_count))
    return [ChartBar(_day_label(day), values.get(day, ())) for day in days]


def _day_label(time: datetime) -> str:
    return f"{time:%b} {time.day}"


def _round_up(value: float, *, whole: bool) -> float:
    """The top of an axis: a round number whose half is round too. With `whole`, that half is a whole number."""
    size = 10.0 ** (ceil(log10(max(value, 2 if whole else 0.2))) - 1)
    return size * next((step for step in (2, 4, 6, 8) if step * size >= value), 10)
