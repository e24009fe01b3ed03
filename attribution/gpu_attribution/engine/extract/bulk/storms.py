"""Counts the lines of an error storm in bulk.

Thousands of ranks print a few shapes of line over and over. Each shape is understood once, each speaker's first line
is read in full, and its repeats are counted without a Python call apiece. Counts stay exact. A repeat is taken to have
the same traceback as the line that it repeats. Where the lines beside it can change its meaning, as in a chain of
exceptions, each speaker's first few are read in full.
"""

from collections import Counter
from collections.abc import Iterator
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from gpu_attribution.engine.extract.bulk.columns import Columns, texts_in
from gpu_attribution.engine.extract.bulk.shapes import (
    FEWEST_IN_BULK,
    Alike,
    Numbers,
    Rows,
    Shapes,
    are_alike,
    numbers_in,
)
from gpu_attribution.engine.extract.folding import PAUSE_SECONDS, Fold, Folds
from gpu_attribution.engine.extract.lines import MAX_QUOTE_BYTES, Found, LineReader, Plan
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.events import Occurrence, Source
from gpu_attribution.engine.text.chunks import CONTEXT_BYTES, Chunk

_MOST_REMEMBERED = 500_000
_MOST_SHAPES = 2000
_READ_IN_A_CHAIN = 4

# A line's place in its chunk, and its plan.
_Line = tuple[int, Plan]
_Speaker = tuple[Plan, bytes, int | None]
# The lines that were read in bulk, by their place.
_Ready = dict[int, tuple[_Speaker, Found]]


class _Repeats:
    """The lines of one shape that are counted, but not yet added to their folds, in order of speaker."""

    def __init__(self, width: int) -> None:
        self.speakers = np.zeros(0, np.uint64)
        self.counts, self.numbers = np.zeros(0, np.intp), np.zeros(0, np.intp)
        self.latest = np.zeros(0, f"V{width}")

    def add(self, speakers: NDArray[np.uint64], numbers: Numbers, rows: Rows) -> list[int]:
        """Returns the rows at which a speaker is first heard."""
        firsts = np.zeros(0, np.intp)
        slots = self.speakers.searchsorted(speakers)
        is_new = self.speakers.take(slots, mode="clip") != speakers if len(self.speakers) else slots == 0
        if is_new.any():
            new, firsts = np.unique(speakers[is_new], return_index=True)
            firsts = np.flatnonzero(is_new)[firsts]
            self._make_room(new)
            slots = self.speakers.searchsorted(speakers)
        self.counts += np.bincount(slots, minlength=len(self.counts))
        self.numbers[slots], self.latest[slots] = numbers, rows.view(self.latest.dtype).ravel()
        return firsts.tolist()

    def _make_room(self, new: NDArray[np.uint64]) -> None:
        places = self.speakers.searchsorted(new)
        self.speakers = np.insert(self.speakers, places, new)
        self.counts, self.numbers, self.latest = (
            np.insert(each, places, np.zeros(1, each.dtype)) for each in (self.counts, self.numbers, self.latest)
        )


class Storm:
    def __init__(self, reader: LineReader, source: Source, folds: Folds) -> None:
        self._reader = reader
        self._source = source
        self._folds = folds
        self._heard: dict[_Speaker, list[Fold]] = {}
        self._times_read: Counter[_Speaker] = Counter()
        self._chained: set[Plan] = set()
        # One batch spans no pause and no progress, so only a speaker's first line in it can start anything new.
        self._batch: dict[Plan, _Repeats] = {}
        self._times: list[float] = []
        self._side: int | None = None
        self._bounds: tuple[float | None, float | None] = (None, None)

    def absorb(self, part: Chunk, shapes: Shapes, first_line: int, around: Surroundings) -> bool:
        """Fold a stretch without progress, of a chunk that begins at `first_line`. False if it must go line by line."""
        low, high = np.searchsorted(shapes.starts, (part.start, part.end)).tolist()
        if high - low < FEWEST_IN_BULK and high - low < len(shapes.starts):
            return False
        common = list(self._common(shapes, low, high))
        rare = shapes.rare[slice(*np.searchsorted(shapes.rare, (low, high)))]
        texts = _texts(part.buffer, shapes, rare)
        if any(len(text) > CONTEXT_BYTES for text in texts):
            return False
        singles = [(plan, text) for text in texts for plan in [self._reader.plan(text)]]
        if any(plan.ends_attempt for plan, _ in (*common, *singles)):
            return False
        changes = [(plan, text) for plan, lines in common for text in _one_for_each_second(plan, lines.rows)]
        steady = self._join_batch(part, [each for each in (*changes, *singles) if each[0].signatures])
        if self._side is None:
            return False

        self._note_chains(part, shapes, {plan for plan, _ in (*common, *singles)})
        lines: list[_Line] = [
            (index, plan) for index, (plan, _) in zip(rare.tolist(), singles, strict=True) if plan.signatures
        ]
        columns, ready = Columns(self._reader, self._source, part.buffer, shapes, first_line, around), _Ready()
        for plan, (indexes, rows) in sorted(common, key=lambda each: not each[0].layout.stamp):
            if steady and plan.repeatable and plan not in self._chained:
                repeats = self._batch.get(plan) or self._batch.setdefault(plan, _Repeats(rows.shape[1]))
                firsts = repeats.add(numbers_in(rows, plan.identity), shapes.numbers[indexes] + first_line, rows)
                indexes = indexes[firsts]
                if len(firsts) >= FEWEST_IN_BULK:
                    ready.update(self._read_new(plan, Alike(indexes, rows[firsts]), columns))
            lines += [(index, plan) for index in indexes.tolist()]
        lines.sort(key=itemgetter(0))
        self._fold_each(lines, ready, part.buffer, shapes, first_line, around)
        if len(self._heard) > _MOST_REMEMBERED or len(self._batch) > _MOST_SHAPES:
            self.settle()
            self._heard.clear()
            self._times_read.clear()
            self._chained.clear()
        return True

    def settle(self) -> None:
        """Add the counted repeats to their folds, and start a new batch."""
        for plan, repeats in self._batch.items():
            repeated = np.flatnonzero(repeats.counts > 1)
            columns = (each[repeated].tolist() for each in (repeats.counts, repeats.numbers, repeats.latest))
            for heard, number, line in zip(*columns, strict=True):
                last = self._occurrence(plan, number, line[:-1])
                for fold in self._heard[plan, _speaker(plan, line), self._side]:
                    fold.event.count += heard - 1
                    fold.event.last = max(fold.event.last, last, key=itemgetter(0))
        self._batch.clear()
        self._times = []

    def _note_chains(self, part: Chunk, shapes: Shapes, plans: set[Plan]) -> None:
        """Finds the plans with a condition on the lines beside them that some line here may meet."""
        edges = part.buffer[: shapes.starts[0]], part.buffer[shapes.ends[-1] :]
        around = Surroundings(b"".join([shapes.digest, *edges]), self._reader.prefixes)
        self._chained |= {
            plan
            for plan in plans - self._chained
            for signature in plan.signatures
            if any(map(around.may_hold, filter(None, (signature.before, signature.after))))
        }

    def _common(self, shapes: Shapes, low: int, high: int) -> Iterator[tuple[Plan, Alike]]:
        for indexes, rows in shapes.common:
            inside = slice(*np.searchsorted(indexes, (low, high)))
            if inside.start < inside.stop and (plan := self._reader.plan(rows[0, :-1].tobytes())).signatures:
                yield plan, Alike(indexes[inside], rows[inside])

    def _read_new(self, plan: Plan, lines: Alike, columns: Columns) -> _Ready:
        """Of each speaker's first line in the batch, those whose speaker no earlier batch has heard."""
        identity = [column for span in plan.identity for column in range(span.start, span.stop)]
        keys = [(plan, speaker, self._side) for speaker in texts_in(lines.rows, identity)]
        new = [row for row, key in enumerate(keys) if key not in self._heard]
        if len(new) < FEWEST_IN_BULK or not (read := columns.read(plan, Alike(lines.indexes[new], lines.rows[new]))):
            return {}
        indexes = lines.indexes.tolist()
        return {indexes[row]: (keys[row], found) for row, found in zip(new, read, strict=True) if found}

    def _fold_each(
        self, lines: list[_Line], ready: _Ready, buffer: bytes, shapes: Shapes, first_line: int, around: Surroundings
    ) -> None:
        indexes = np.array([index for index, _ in lines], np.intp)
        places = (each[indexes].tolist() for each in (shapes.starts, shapes.ends, shapes.numbers))
        for (index, plan), start, end, ends_before in zip(lines, *places, strict=True):
            if first := ready.get(index):
                self._heard[first[0]] = self._folds.add(first[1])
                continue
            line, number = buffer[start:end], first_line + ends_before
            key = plan, _speaker(plan, line), self._side
            folds = self._heard.get(key) if plan.repeatable else None
            if plan in self._chained and self._times_read[key] < _READ_IN_A_CHAIN:
                self._times_read[key] += 1
                folds = None
            if folds is None:
                self._heard[key] = self._folds.add(
                    self._reader.read(plan, line, number, (start, end), around, self._source)
                )
            for fold in folds or ():
                fold.add(self._occurrence(plan, number, line), self._folds.progress_line)

    def _join_batch(self, part: Chunk, lines: list[tuple[Plan, bytes]]) -> bool:
        """Settle the batch if this stretch does not fit into it. False if there may be a pause inside the stretch."""
        prefixes = self._reader.prefixes
        times: list[float] = []
        for plan, line in lines:
            if plan.layout.stamp or plan.layout.uptime:
                time = prefixes.time(line, plan.layout) if plan.layout.stamp else plan.layout.uptime_of(line)
                times += [time] if time is not None else []
        times = [min(times), max(times)] if times else []
        around = Surroundings(part.buffer, prefixes)
        before, after = around.time_before(part.start), around.time_after(part.end)
        dated = any(plan.layout.stamp for plan, _ in lines)
        side = self._folds.side_of_all(
            [*filter(None, (before, around.time_before(part.end))), *(times if dated else ())]
        )
        together = self._times + times
        if side != self._side or (together and max(together) - min(together) > PAUSE_SECONDS):
            self.settle()
            together = times
        self._side, self._bounds = side, (before, after if (after or 0) >= (before or 0) else None)
        self._times = [min(together), max(together)] if together else []
        return not times or times[1] - times[0] <= PAUSE_SECONDS

    def _occurrence(self, plan: Plan, number: int, line: bytes) -> Occurrence:
        time = self._reader.prefixes.time(line, plan.layout)
        uptime = plan.layout.uptime_of(line)
        return Occurrence(number, line[:MAX_QUOTE_BYTES], time, *((time, time) if time else self._bounds), uptime)


def _speaker(plan: Plan, line: bytes) -> bytes:
    """The text in which a line's repeats agree with it."""
    return b"".join([line[span] for span in plan.identity])


def _texts(buffer: bytes, shapes: Shapes, indexes: Numbers) -> list[bytes]:
    spans = zip(shapes.starts[indexes].tolist(), shapes.ends[indexes].tolist(), strict=True)
    return [buffer[start:end] for start, end in spans]


def _one_for_each_second(plan: Plan, rows: Rows) -> list[bytes]:
    """And the first line, whether it is dated or not."""
    span = plan.layout.second or plan.layout.uptime
    if span is None or are_alike(rows, span):
        return [rows[0, :-1].tobytes()]
    stamps = numbers_in(rows, [span])
    changes = np.flatnonzero(stamps[1:] != stamps[:-1]) + 1
    distinct = dict(zip(stamps[changes].tolist(), changes.tolist(), strict=True))
    return [rows[row, :-1].tobytes() for row in (0, *distinct.values())]
