"""Keeps a bounded series of one log's progress lines, from the first to the last.

A short log is kept whole. In a longer one, each sample is the first progress line a stride beyond the last, and the
stride grows whenever there are too many. Where two samples show a pause, or a step that goes back, the two lines on
either side of it are found by bisection. All of this follows offsets in the log, so chunks do not change it.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine.extract.progress.seek import Page, Probe
from gpu_attribution.engine.model.events import Sample, Source

# A step that takes this much longer than usual is a pause.
_SHORTEST_PAUSE = 20
_PACES_REMEMBERED = 5
_FIRST_STRIDE = 64
# The text between two samples is held for bisection, so this bounds memory.
_LONGEST_STRIDE = 8 * 1024 * 1024
_MOST_OF_OTHER_KINDS = 8


class Detail(NamedTuple):
    samples: int
    breaks: int


_FINE = Detail(samples=512, breaks=64)
_COARSE = Detail(samples=16, breaks=0)
_FINE_LOGS = 16


@dataclass(frozen=True)
class _Break:
    seconds: float
    before: Probe
    after: Probe


class Sampler:
    def __init__(self, detail: Detail) -> None:
        self._detail = detail
        self._kept: list[Probe] = []
        self._breaks: list[_Break] = []
        self._pages: list[Page] = []
        self._paces: deque[float] = deque(maxlen=_PACES_REMEMBERED)
        self._previous: Probe | None = None
        self._last: Probe | None = None
        self._next = 0
        self._stride = 0

    def read(self, page: Page, last: Probe) -> None:
        """`last` is the page's last progress line."""
        self._pages.append(page)
        self._last = last
        while self._next <= last.offset and (probe := page.first_from(self._next)):
            self._keep(probe)
        kept = takewhile(lambda probe: not probe.is_settled, reversed(self._kept))
        for probe in (*kept, *(side for each in self._breaks for side in (each.before, each.after))):
            probe.settle()

    def finish(self) -> list[Sample]:
        if not self._last:
            return []
        if self._previous and self._last.offset > self._previous.offset:
            self._look_between(self._previous, self._last)
        sides = (side for each in self._breaks for side in (each.before, each.after))
        probes = {probe.offset: probe for probe in (*self._kept, *sides, self._last)}
        return [probes[offset].settle() for offset in sorted(probes)]

    def _keep(self, probe: Probe) -> None:
        if self._previous:
            self._look_between(self._previous, probe)
        self._previous, self._pages = probe, self._pages[-1:]
        self._kept.append(probe)
        if len(self._kept) > self._detail.samples:
            self._kept = self._kept[::2]
            gaps = [after.offset - before.offset for before, after in zip(self._kept, self._kept[1:], strict=False)]
            self._stride = min(_LONGEST_STRIDE, max(_FIRST_STRIDE, 2 * self._stride, int(median(gaps)) - 1))
        self._next = max(probe.end, probe.offset + self._stride)

    def _look_between(self, before: Probe, after: Probe) -> None:
        if not self._detail.breaks or before.kind != after.kind:
            return
        full = len(self._breaks) == self._detail.breaks
        least = min(each.seconds for each in self._breaks) if full else _SHORTEST_PAUSE
        if self._lost(before, after) > least:
            near = self._narrowed(before, after)
            if (seconds := self._lost(*near)) > least:
                if full:
                    self._breaks.remove(min(self._breaks, key=attrgetter("seconds")))
                self._breaks.append(_Break(seconds, *near))
        if (steps := _steps_between(before, after)) and before.time and after.time:
            self._paces.append((after.time - before.time) / steps)

    def _lost(self, before: Probe, after: Probe) -> float:
        """The seconds between two lines that their steps do not account for. A step that goes back always counts."""
        elapsed = after.time - before.time if before.time and after.time else 0
        if after.position < before.position:
            return _SHORTEST_PAUSE + 1 + max(0, elapsed)
        return elapsed - _steps_between(before, after) * (median(self._paces) if self._paces else 0)

    def _narrowed(self, before: Probe, after: Probe) -> tuple[Probe, Probe]:
        ceiling = after.offset
        while before.end < ceiling:
            middle = (before.end + ceiling) // 2
            probe = self._first_of_kind(before.kind, middle, ceiling)
            if probe is None:
                ceiling = middle
            elif probe.position < before.position or (
                probe.position <= after.position and self._lost(before, probe) >= self._lost(probe, after)
            ):
                after, ceiling = probe, middle
            else:
                before = probe
        return before, after

    def _first_of_kind(self, kind: str, offset: int, ceiling: int) -> Probe | None:
        for _ in range(_MOST_OF_OTHER_KINDS):
            probe = next(filter(None, (page.first_from(offset) for page in self._pages)), None)
            if probe is None or probe.offset >= ceiling:
                break
            if probe.kind == kind:
                return probe
            offset = probe.end
        return None


_ROUNDS_KEPT = 8
_MOST_LINES = 4096
# A round begins anywhere within a step, so it takes two to hear every rank.
_STEPS_IN_A_ROUND = 2
_SHORTEST_STRIDE = 4096


class Rounds:
    """Each round lies half as far again into the progress as the one before."""

    def __init__(self) -> None:
        self._rounds: deque[list[Sample]] = deque(maxlen=_ROUNDS_KEPT)
        self._open: list[Probe] = []
        self._steps: set[tuple[float, ...]] = set()
        self._first: int | None = None
        self._next = 0

    def read(self, page: Page, last: Probe) -> None:
        while self._next <= last.offset and (probe := page.first_from(self._next)):
            self._first = probe.offset if self._first is None else self._first
            self._steps.add(probe.position)
            if len(self._steps) > _STEPS_IN_A_ROUND or len(self._open) == _MOST_LINES:
                self._close()
                self._next = probe.end + max(_SHORTEST_STRIDE, (probe.offset - self._first) // 2)
            else:
                self._open.append(probe)
                self._next = probe.end
        for probe in self._open:
            probe.settle()

    def finish(self) -> list[Sample]:
        self._close()
        return [sample for samples in self._rounds for sample in samples]

    def _close(self) -> None:
        if len(self._open) > 2 * _STEPS_IN_A_ROUND:
            self._rounds.append([probe.settle() for probe in self._open])
        self._open, self._steps = [], set()


class SampleBudget:
    """Thousands of ranks may log the same steps, so only the first few logs by name keep a fine series."""

    def __init__(self) -> None:
        self._fine: dict[Source, list[Sample]] = {}

    @contextmanager
    def samplers_for(self, source: Source) -> Iterator[list[Sampler | Rounds]]:
        """The samplers to scan a log with. Afterwards, it has its samples."""
        fine = len(self._fine) < _FINE_LOGS or any(source.sort_key < other.sort_key for other in self._fine)
        coarse, closer, rounds = Sampler(_COARSE), Sampler(_FINE), Rounds()
        yield [coarse, closer, rounds] if fine else [coarse]
        source.samples = few = coarse.finish()
        if fine and few:
            self._fine[source], source.samples, source.rank_samples = few, closer.finish(), rounds.finish()
        self._trim()

    def merge(self, other: "SampleBudget") -> None:
        self._fine |= other._fine
        self._trim()

    def _trim(self) -> None:
        while len(self._fine) > _FINE_LOGS:
            last = max(self._fine, key=attrgetter("sort_key"))
            last.samples, last.rank_samples = self._fine.pop(last), ()


def _steps_between(before: Probe, after: Probe) -> float:
    if not before.position or before.position[:-1] != after.position[:-1] or not after.position:
        return 0
    return max(0, after.position[-1] - before.position[-1])
