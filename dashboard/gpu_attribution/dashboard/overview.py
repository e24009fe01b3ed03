"""The figures of the overview."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import floor, log10
from typing import NamedTuple

from gpu_attribution.blueprint.core.durations import DAY, HOUR
from gpu_attribution.blueprint.store.totals import Total
from gpu_attribution.dashboard.rendering import as_time

# The owners of failures. What the scheduler or a person ended on purpose is counted apart.
SERIES = ("hardware", "system_software", "application", "unattributed")
_MOST_CAUSES = 8
_MOST_LABELS = 5


class Period(NamedTuple):
    label: str
    span: int
    bars: int

    def since(self, now: float) -> int:
        """The last bar is the hour or day that is under way."""
        return int(now) - int(now) % self.span - (self.bars - 1) * self.span


PERIODS = {
    "24h": Period("24 hours", HOUR, 24),
    "7d": Period("7 days", DAY, 7),
    "30d": Period("30 days", DAY, 30),
    "90d": Period("90 days", DAY, 90),
}


class Segment(NamedTuple):
    owner: str
    value: float
    # In percent of the chart's height, from its top.
    top: float
    height: float


@dataclass(frozen=True)
class Bar:
    time: int
    label: str
    is_labelled: bool
    segments: list[Segment]


@dataclass(frozen=True)
class Chart:
    top: float
    bars: list[Bar]


class Overview:
    def __init__(self, rows: Sequence[Total], period: Period, now: float) -> None:
        self.period, self.since = period, period.since(now)
        self.jobs = sum(row.jobs for row in rows)
        self.gpu_hours = sum(row.gpu_seconds for row in rows) / HOUR
        self.stopped = sum(row.jobs for row in rows if row.sub_domain == "scheduler")
        self.failures, self.lost, self.gaps = Counter[str](), Counter[str](), Counter[str]()
        by_bar: tuple[Counter[tuple[int, str]], ...] = (Counter(), Counter())
        self._by_cause: dict[str, list[float]] = {}
        for row in (row for row in rows if row.sub_domain not in ("none", "scheduler")):
            owner = row.sub_domain if row.sub_domain in SERIES else "unattributed"
            self.failures[owner] += row.jobs
            self.lost[owner] += round(row.gpu_seconds)
            by_bar[0][row.time, owner] += row.jobs
            by_bar[1][row.time, owner] += round(row.gpu_seconds)
            sums = self._by_cause.setdefault(row.cause, [0, 0])
            sums[:] = sums[0] + row.jobs, sums[1] + row.gpu_seconds / HOUR
            if row.cause == "unknown":
                self.gaps.update(dict.fromkeys(row.gaps.split(","), row.jobs))
        self.unknown = int(self._by_cause.get("unknown", [0])[0])
        self.failure_chart = self._chart(by_bar[0], 1)
        self.loss_chart = self._chart(by_bar[1], HOUR)

    @property
    def causes(self) -> list[tuple[str, float, float]]:
        """The half that failed the most jobs and the half that cost the most, each with its jobs and GPU-hours."""
        every = [(cause, jobs, hours) for cause, (jobs, hours) in self._by_cause.items()]
        by_jobs, by_hours = (sorted(every, key=lambda row: (-row[column], row[0])) for column in (1, 2))  # type: ignore[operator]
        leading = dict.fromkeys(row for pair in zip(by_hours, by_jobs, strict=True) for row in pair)
        return sorted(list(leading)[:_MOST_CAUSES], key=lambda row: (-row[2], -row[1]))

    def _chart(self, values: Mapping[tuple[int, str], int], unit: int) -> Chart:
        span, count = self.period.span, self.period.bars
        times = range(self.since, self.since + count * span, span)
        top = _round_up(max(sum(values[time, owner] for owner in SERIES) for time in times) / unit)
        every = -(-count // _MOST_LABELS)
        bars = []
        for number, time in enumerate(times):
            segments, level = [], 100.0
            for owner in SERIES:
                value = values[time, owner] / unit
                level -= 100 * value / top
                segments.append(Segment(owner, value, level, 100 * value / top))
            moment = as_time(time)
            label = f"{moment:%H}:00" if span == HOUR else f"{moment:%b} {moment.day}"
            bars.append(Bar(time, label, number % every == every // 2, segments))
        return Chart(top, bars)


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    size = 10 ** floor(log10(max(value, 1)))
    return float(next(step * size for step in (2, 3, 4, 6, 8, 10) if step * size >= value and not step * size % 2))
