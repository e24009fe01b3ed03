"""Finds where one device's metric really changed, as opposed to being reset, misread or left over from before.

A device may have several series: a changed label starts a new one, and a second scraper doubles it. Series that follow
one another are joined into a *chain*. Changes are found in each chain, and those that two chains share are merged.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise, takewhile
from math import inf, nan
from typing import NamedTuple

from gpu_attribution.engine.model.definitions import Metric
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.series import MetricSample

# A value that returns within this many seconds never changed: the readings in between were wrong.
_GLITCH_SECONDS = 600
# A range query repeats a series for this long after its last sample.
_LOOKBACK_SECONDS = 300
# This is Prometheus's default. A shorter silence is no sign that a target is gone.
_SCRAPE_SECONDS = 60
# A counter that rises by more than this does not land exactly on its old value by chance.
_MAX_CHANCE_RISE = 4
# No device has more series side by side. The limit keeps hostile input from taking quadratic time.
_MAX_CHAINS_TRIED = 64


class DeviceSeries(NamedTuple):
    """One series of a device, without its blank readings."""

    source: Source
    labels: Mapping[str, str]
    samples: Sequence[MetricSample]

    @property
    def start(self) -> float:
        return self.samples[0].time


class MetricChange(NamedTuple):
    # None if the series already had the new state at its first sample.
    before: MetricSample | None
    after: MetricSample
    # The time until which the new state is known to have lasted.
    until: float
    # For a restart: when the scrape after `before` was due.
    missed_scrape: float | None = None


# A change, and the series that holds the sample after it.
SeriesChange = tuple[MetricChange, DeviceSeries]


def find_changes(
    metric: Metric, series: Iterable[DeviceSeries], heartbeats: Sequence[DeviceSeries]
) -> list[SeriesChange]:
    """Every change of one device, once, in order of time."""
    ordered = sorted(series, key=lambda each: (each.start, sorted(each.labels.items()), each.source.name, each.samples))
    found: list[SeriesChange] = []
    for chain in _chain_series(ordered):
        starts = [each.start for each in chain]
        # Where two series overlap, the later one's samples count.
        with_ends = zip(chain, [*starts[1:], inf], strict=True)
        samples = [sample for each, end in with_ends for sample in each.samples if sample.time < end]
        found += [(each, chain[bisect_right(starts, each.after.time) - 1]) for each in _changes_in(metric, samples)]
    if metric.kind == "code":
        found += _first_appearances(ordered, heartbeats)
    found.sort(key=lambda each: (each[0].after, each[0].before is None))
    return found if metric.kind == "flag" else list(_without_duplicates(found))


def _chain_series(series: Sequence[DeviceSeries]) -> list[list[DeviceSeries]]:
    """Series that run side by side go into different chains, and so are never compared."""
    chains: list[list[DeviceSeries]] = []
    for new in series:
        ended = [chain for chain in chains[-_MAX_CHAINS_TRIED:] if _may_follow(chain[-1], new)]
        if ended:
            max(ended, key=lambda chain: _similarity(chain[-1], new)).append(new)
        else:
            chains.append([new])
    return chains


def _may_follow(old: DeviceSeries, new: DeviceSeries) -> bool:
    overlap = old.samples[-1].time - new.start
    return overlap < 0 or (overlap <= _LOOKBACK_SECONDS and new.start - old.start > _SCRAPE_SECONDS)


def _similarity(old: DeviceSeries, new: DeviceSeries) -> tuple[bool, int, float]:
    last = old.samples[-1]
    return last.value == new.samples[0].value, len(old.labels.items() & new.labels.items()), last.time


def _without_duplicates(changes: Iterable[SeriesChange]) -> Iterator[SeriesChange]:
    """Two scrapers see one change at slightly different times."""
    last_reached: dict[float, float] = {}
    for change, series in changes:
        time, value = change.after
        if time - last_reached.get(value, -inf) > _SCRAPE_SECONDS:
            last_reached[value] = time
            yield change, series


def _changes_in(metric: Metric, samples: Sequence[MetricSample]) -> Iterator[MetricChange]:
    if metric.kind == "counter":
        return _counter_rises(samples)
    if metric.kind == "code":
        return _new_codes(samples)
    if metric.kind == "flag":
        return _raised_flags(metric, samples)
    return _restarts(samples)


def _counter_rises(samples: Sequence[MetricSample]) -> Iterator[MetricChange]:
    """A fall is a reset, unless the counter soon returns to its peak. The value just after a reset is not a rise."""
    peak: MetricSample | None = None
    for index, (before, after) in enumerate(pairwise(samples)):
        if after.value < before.value and (peak is None or before.time - peak.time > _GLITCH_SECONDS):
            peak = before
        if after.value <= before.value:
            continue
        if peak and after.value >= peak.value:
            jumps_back = after.value == peak.value and after.value - before.value > _MAX_CHANCE_RISE
            if jumps_back or after.time - peak.time <= _GLITCH_SECONDS:
                before = peak
            peak = None
        if after.value > before.value and not _is_spike(before, samples, index + 1):
            yield MetricChange(before, after, after.time)


def _is_spike(before: MetricSample, samples: Sequence[MetricSample], index: int) -> bool:
    """A reset goes to zero, so a counter that soon goes back to its earlier value was misread."""
    until = samples[index].time + _GLITCH_SECONDS
    soon = list(takewhile(lambda sample: sample.time <= until, samples[index : index + 64]))
    return before.value > 0 and soon[-1].value == before.value


def _new_codes(samples: Sequence[MetricSample]) -> Iterator[MetricChange]:
    last_seen: dict[float, float] = {}
    for before, after in pairwise(samples):
        last_seen[before.value] = before.time
        if after.value not in (0, before.value) and before.time - last_seen.get(after.value, 0) > _GLITCH_SECONDS:
            yield MetricChange(before, after, after.time)


def _first_appearances(series: Sequence[DeviceSeries], heartbeats: Sequence[DeviceSeries]) -> Iterator[SeriesChange]:
    """A code that starts its series is new only if the exporter had just been reporting on the device without it."""
    first_seen: dict[float, tuple[float, DeviceSeries]] = {}
    for each in series:
        for time, code in each.samples:
            if code not in first_seen or time < first_seen[code][0]:
                first_seen[code] = time, each
    scrapes = sorted({sample.time for each in (*series, *heartbeats) for sample in each.samples})
    for code, (time, each) in first_seen.items():
        if code and time == each.start and scrapes[0] <= time - _SCRAPE_SECONDS:
            previous = scrapes[bisect_left(scrapes, time) - 1]
            if time - previous <= _GLITCH_SECONDS:
                yield MetricChange(MetricSample(previous, nan), MetricSample(time, code), time), each


def _raised_flags(metric: Metric, samples: Sequence[MetricSample]) -> Iterator[MetricChange]:
    def is_raised(sample: MetricSample) -> bool:
        value = int(sample.value)
        return bool(value & metric.bits if metric.bits else sample.value) and not value & metric.unless_bits

    before: MetricSample | None = None
    for raised, group in groupby(samples, is_raised):
        run = list(group)
        if raised:
            yield MetricChange(before, run[0], run[-1].time)
        before = run[-1]


def _restarts(samples: Sequence[MetricSample]) -> Iterator[MetricChange]:
    """Jitter and a corrected clock shift a start time too, but only a restart puts it between two scrapes."""
    for index, (before, after) in enumerate(pairwise(samples)):
        earliest, latest = before.time - _LOOKBACK_SECONDS - _SCRAPE_SECONDS, after.time + _SCRAPE_SECONDS
        if after.value - before.value > _SCRAPE_SECONDS and earliest <= after.value <= latest:
            step = before.time - samples[index - 1].time if index else 0
            due = before.time + (step if _SCRAPE_SECONDS < step <= _LOOKBACK_SECONDS else _SCRAPE_SECONDS)
            yield MetricChange(before, after, after.time, due)
