"""Follows one device through all its series: a label that changes starts a new one, and a second scraper doubles it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_attribution.engine.extract.metrics.changes import GLITCH, LOOKBACK, SCRAPE_INTERVAL, Move, find_moves
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.ruleset import Metric
from gpu_attribution.engine.model.series import MetricSample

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
