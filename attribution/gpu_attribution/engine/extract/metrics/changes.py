"""Finds where a series really moved, as opposed to being reset, misread or left from before."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from gpu_attribution.engine.model.ruleset import Metric
from gpu_attribution.engine.model.series import MetricSample

# A value that is back within this many seconds never left: the readings between were wrong.
GLITCH = 600
# A range query repeats a series for this long after its last sample.
LOOKBACK = 300
# Prometheus's default. A shorter silence is no sign that a target is gone.
SCRAPE_INTERVAL = 60
# A count above this does not come back to exactly where it was by chance.
_FEW = 4


class Move(NamedTuple):
    # None if the series was already so at its first sample.
    before: MetricSample | None
    after: MetricSample
    # Until when the new state is known to have lasted.
    until: float
    # When the scrape after `before` was due, if that is what dates the move.
    missed: float | None = None


def find_moves(metric: Metric, samples: Sequence[MetricSample]) -> list[Move]:
    if metric.kind == "counter":
        return list(_rises(samples))
    if metric.kind == "code":
        return list(_new_codes(samples))
    if metric.kind == "flag":
        return list(_raisings(metric, samples))
    return list(_restarts(samples)) if metric.kind == "start_time" else []


def _rises(samples: Sequence[MetricSample]) -> Iterator[Move]:
    """A fall is a reset, and what the counter shows just after one may have been counted as it started."""
    peak: MetricSample | None = None
    for index, (before, after) in enumerate(pairwise(samples)):
        if after.value < before.value and (peak is None or before.time - peak.time > GLITCH):
            peak = before
        if after.value <= before.value:
            continue
        if peak and after.value >= peak.value:
            if after.time - peak.time <= GLITCH or (after.value == peak.value and after.value - before.value > _FEW):
                before = peak
            peak = None
        if after.value > before.value and not _is_spike(before, samples, index + 1):
            yield Move(before, after, after.time)


def _is_spike(before: MetricSample, samples: Sequence[MetricSample], index: int) -> bool:
    """A reset goes to zero; only a misreading goes back to the count before it."""
    until = samples[index].time + GLITCH
    soon = list(takewhile(lambda sample: sample.time <= until, samples[index : index + 64]))
    return before.value > 0 and soon[-1].value == before.value


def _new_codes(samples: Sequence[MetricSample]) -> Iterator[Move]:
    last_seen: dict[float, float] = {}
    for before, after in pairwise(samples):
        last_seen[before.value] = before.time
        if after.value not in (0, before.value) and before.time - last_seen.get(after.value, 0) > GLITCH:
            yield Move(before, after, after.time)


def _raisings(metric: Metric, samples: Sequence[MetricSample]) -> Iterator[Move]:
    def is_raised(sample: MetricSample) -> bool:
        value = int(sample.value)
        return bool(value & metric.bits if metric.bits else sample.value) and not value & metric.unless_bits

    before: MetricSample | None = None
    for raised, group in groupby(samples, is_raised):
        run = list(group)
        if raised:
            yield Move(before, run[0], run[-1].time)
        before = run[-1]


def _restarts(samples: Sequence[MetricSample]) -> Iterator[Move]:
    """Jitter and a corrected clock shift a start time too, but not to between two scrapes."""
    for index, (before, after) in enumerate(pairwise(samples)):
        between_scrapes = before.time - LOOKBACK - SCRAPE_INTERVAL <= after.value <= after.time + SCRAPE_INTERVAL
        if after.value - before.value > SCRAPE_INTERVAL and between_scrapes:
            step = before.time - samples[index - 1].time if index else 0
            due = before.time + (step if SCRAPE_INTERVAL < step <= LOOKBACK else SCRAPE_INTERVAL)
            yield Move(before, after, after.time, due)
