"""Drops the samples that say nothing: those inside a flat stretch, or inside a steady climb."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence

from gpu_attribution.engine.model.series import MetricSample, Series

# Inside a climb, samples are kept this close, so that what is left still dates it.
_CLIMB_STEP = 240


def downsample(node_series: Sequence[Series], heartbeats: Collection[str]) -> list[Series]:
    """The series of one node. Each keeps its samples around the start of any other, because they date that start."""
    starts = {series.samples[0].time for series in node_series}
    thinned = []
    for series in node_series:
        samples = series.samples
        times = [sample.time for sample in samples]
        marks = {bisect_left(times, start) for start in starts}
        kept = {0, len(samples) - 2, len(samples) - 1, *(mark - back for mark in marks for back in (0, 1))}
        if series.name not in heartbeats:
            kept.update(_around_changes(samples))
        thinned.append(Series(series.labels, [samples[index] for index in sorted(kept) if 0 <= index < len(samples)]))
    return thinned


def _around_changes(samples: Sequence[MetricSample]) -> Iterable[int]:
    last_kept = 0.0
    for index, sample in enumerate(samples):
        # Two samples before a change give the scrape interval.
        near = [each.value for each in samples[max(0, index - 2) : index + 3]]
        climbing = len(near) == 5 and near[0] < near[1] < near[2] < near[3] < near[4]
        if min(near) != max(near) and not (climbing and sample.time - last_kept < _CLIMB_STEP):
            last_kept = sample.time
            yield index
