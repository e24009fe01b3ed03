"""Finds where a series really moved, as opposed to being reset, misread or left from before."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from gpu_attribution.engine.model.definitions import Metric
from gpu_attribution.engine.model.events import Source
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


# No device has more series side by side; the bound keeps hostile input from taking quadratic time.
_MOST_LANES_TRIED = 64


class Piece(NamedTuple):
    """One series, without its blank readings."""

    source: Source
    labels: Mapping[str, str]
    samples: Sequence[MetricSample]

    @property
    def start(self) -> float:
        return self.samples[0].time


class Sighting(NamedTuple):
    move: Move
    # The series that holds the sample after the move.
    piece: Piece


def follow(metric: Metric, pieces: Iterable[Piece], heartbeats: Sequence[Piece]) -> list[Sighting]:
    """Every move of one device, once, in order of time."""
    ordered = sorted(
        pieces, key=lambda piece: (piece.start, sorted(piece.labels.items()), piece.source.name, piece.samples)
    )
    seen: list[Sighting] = []
    for lane in _lanes(ordered):
        starts = [piece.start for piece in lane]
        for move in find_moves(metric, _joined(lane)):
            seen.append(Sighting(move, lane[bisect_right(starts, move.after.time) - 1]))
    if metric.kind == "code":
        seen += _appearances(ordered, heartbeats)
    return list(_once(metric, sorted(seen, key=lambda each: (each.move.after, each.move.before is None))))


def _lanes(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Series that follow one another share a lane. Those that run side by side are never compared."""
    lanes: list[list[Piece]] = []
    for piece in pieces:
        ended = [lane for lane in lanes[-_MOST_LANES_TRIED:] if _hands_over(lane[-1], piece)]
        if ended:
            max(ended, key=lambda lane: _likeness(lane[-1], piece)).append(piece)
        else:
            lanes.append([piece])
    return lanes


def _hands_over(old: Piece, new: Piece) -> bool:
    overlap = old.samples[-1].time - new.start
    return overlap < 0 or (overlap <= LOOKBACK and new.start - old.start > SCRAPE_INTERVAL)


def _likeness(old: Piece, new: Piece) -> tuple[bool, int, float]:
    last = old.samples[-1]
    return last.value == new.samples[0].value, len(old.labels.items() & new.labels.items()), last.time


def _joined(lane: Sequence[Piece]) -> list[MetricSample]:
    ends = [*(piece.start for piece in lane[1:]), float("inf")]
    return [sample for piece, end in zip(lane, ends, strict=True) for sample in piece.samples if sample.time < end]


def _appearances(pieces: Sequence[Piece], heartbeats: Sequence[Piece]) -> Iterator[Sighting]:
    """Absent is not zero; but a code is new if the exporter had been answering for the device without it."""
    first_seen: dict[float, tuple[float, Piece]] = {}
    for piece in pieces:
        for time, code in piece.samples:
            if code not in first_seen or time < first_seen[code][0]:
                first_seen[code] = time, piece
    scrapes = sorted({sample.time for piece in (*pieces, *heartbeats) for sample in piece.samples})
    for code, (time, piece) in first_seen.items():
        if code and time == piece.start and scrapes[0] <= time - SCRAPE_INTERVAL:
            previous = scrapes[bisect_left(scrapes, time) - 1]
            if time - previous <= GLITCH:
                yield Sighting(Move(MetricSample(previous, float("nan")), MetricSample(time, code), time), piece)


def _once(metric: Metric, sightings: Iterable[Sighting]) -> Iterator[Sighting]:
    """Two scrapers see one move at slightly different times."""
    last_seen: dict[float, Sighting] = {}
    for sighting in sightings:
        move = sighting.move
        twin = last_seen.get(move.after.value)
        if twin and move.after.time - twin.move.after.time <= SCRAPE_INTERVAL and metric.kind != "flag":
            continue
        last_seen[move.after.value] = sighting
        yield sighting
