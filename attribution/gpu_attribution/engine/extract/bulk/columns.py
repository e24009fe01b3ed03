"""Reads many lines of one shape at once. Each line gives the same events as `LineReader.read` would.

In a storm, the first line of each of thousands of ranks must be read in full. A field lies in the same columns of all
those lines, so it is sliced out of all of them in one step.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import repeat

import numpy as np

from gpu_attribution.engine.extract.bulk.shapes import LineGroup, Numbers, Rows, SortedLines, is_constant, texts_in
from gpu_attribution.engine.extract.lines import (
    MAX_QUOTE_BYTES,
    LineEvents,
    LineReader,
    ShapePlan,
    SignatureMatch,
    decode_field,
    variant_of,
)
from gpu_attribution.engine.extract.reports import is_continuation
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.text.chunks import CONTEXT_BYTES

# Takes the place of a time that only `Surroundings` can find, so that the line must be read on its own.
_UNKNOWN_TIME = -1.0


class ColumnReader:
    """Reads from one chunk. It is quickest to read the dated shapes first, because they date the others."""

    def __init__(
        self, reader: LineReader, source: Source, lines: SortedLines, first_line: int, around: Surroundings
    ) -> None:
        self._reader, self._prefixes, self._source, self._around = reader, reader.prefixes, source, around
        self._lines, self._first_line = lines, first_line
        self._array = np.frombuffer(lines.buffer, np.uint8)
        self._time_by_index: dict[int, float | None] = {}

    def read(self, plan: ShapePlan, group: LineGroup) -> list[LineEvents | None] | None:
        """The events of each line. None, for the whole group or for one line, means that `LineReader` must read it."""
        matches = self._simple_matches(plan)
        has_redraws = (self._array[self._lines.starts[group.indexes] - 1] == ord("\r")).any()
        if not matches or has_redraws or is_continuation(group.rows[0].tobytes(), self._source):
            return None
        occurrences = self._occurrences(plan, group)
        by_match = [self._events(match, group.rows, occurrences) for match in matches]
        return [
            None if at.earliest == _UNKNOWN_TIME or at.latest == _UNKNOWN_TIME else events
            for at, events in zip(occurrences, zip(*by_match, strict=True), strict=True)
        ]

    def _simple_matches(self, plan: ShapePlan) -> list[SignatureMatch]:
        """The matches that give an event. Empty if that depends on a line's digits, or on other lines."""
        if not plan.matches:
            return []
        chosen, explained = [], False
        for match in self._reader.effective_matches(plan, b"", self._source):
            signature = match.signature
            if explained and signature.role != "fact":
                continue
            if signature.role != "noise":
                if signature.has_conditions and not self._around.may_meet_conditions(signature):
                    continue
                if signature.has_conditions or signature.decoder or "time" in match.groups or match.form != "report":
                    return []
                chosen.append(match)
            explained = explained or signature.role != "fact"
        return chosen

    def _occurrences(self, plan: ShapePlan, group: LineGroup) -> list[Occurrence]:
        texts, layout = texts_in(group.rows, slice(-1)), plan.layout
        numbers = (self._lines.newlines_before[group.indexes] + self._first_line).tolist()
        uptimes = map(layout.uptime_of, texts) if layout.uptime else repeat(None)
        if layout.stamp:
            times = list(map(self._prefixes.time_of, texts, repeat(layout)))
            self._time_by_index.update(zip(group.indexes.tolist(), times, strict=True))
            bounds = [_UNKNOWN_TIME if time is None else time for time in times]
            return list(map(Occurrence, numbers, texts, times, bounds, bounds, uptimes))
        starts, ends, hints = self._lines.starts[group.indexes], self._lines.ends[group.indexes], self._clock_hints
        above, below = hints[hints.searchsorted(starts) - 1], hints[hints.searchsorted(ends)]
        earliest, latest = self._times_at(above, starts - above), self._times_at(below, below - ends)
        # Buffered output arrives late, so the dated line below can be the older one.
        latest = [
            None if before and after and _UNKNOWN_TIME < after < before else after
            for before, after in zip(earliest, latest, strict=True)
        ]
        return list(map(Occurrence, numbers, texts, repeat(None), earliest, latest, uptimes))

    @cached_property
    def _clock_hints(self) -> Numbers:
        """The offset of each colon between two pairs of digits, and a sentinel far beyond either end."""
        colons = np.flatnonzero(self._array[2:-2] == ord(":")) + 2
        for shift in (1, -1, 2, -2):
            colons = colons[self._array[colons + shift] - np.uint8(ord("0")) <= 9]
        return np.concatenate(([-2 * CONTEXT_BYTES], colons, [len(self._array) + 2 * CONTEXT_BYTES]))

    def _times_at(self, hints: Numbers, distances: Numbers) -> list[float | None]:
        """The time of the line that holds each hint; None where the hint is too far away to count."""
        starts, ends = self._lines.starts, self._lines.ends
        indexes = starts.searchsorted(hints, "right") - 1
        is_usable = (indexes >= 0) & (hints < ends[indexes]) & (ends[indexes] - starts[indexes] <= MAX_QUOTE_BYTES)
        indexes[~is_usable | (distances > CONTEXT_BYTES // 2)] = -1
        for index in set(indexes.tolist()) - self._time_by_index.keys() - {-1}:
            self._time_by_index[index] = self._prefixes.time_of(self._lines.buffer[starts[index] : ends[index]])
        times, too_far = map(self._time_by_index.get, indexes.tolist()), (distances > CONTEXT_BYTES).tolist()
        return [None if far else time or _UNKNOWN_TIME for time, far in zip(times, too_far, strict=True)]

    def _events(self, match: SignatureMatch, rows: Rows, places: list[Occurrence]) -> Iterator[tuple[Event, Hashable]]:
        signature, count = match.signature, len(places)
        shared, columns = dict(match.fields), dict[str, list[str]]()
        for name, span in match.varying:
            if is_constant(rows, span):
                shared[name] = decode_field(rows[0, span].tobytes())
            else:
                columns[name] = list(map(decode_field, texts_in(rows, span)))
        all_fields = [shared.copy() for _ in places]
        for name, column in columns.items():
            for fields, text in zip(all_fields, column, strict=True):
                fields[name] = text

        def texts(name: str) -> Sequence[str | None]:
            return columns.get(name) or [shared.get(name)] * count

        def numbers(name: str) -> Sequence[int | None]:
            # A field that is a number in one line of a shape is a number in all.
            is_number = shared.get(name, "").isdecimal()
            return list(map(int, columns.get(name) or [shared[name]] * count)) if is_number else [None] * count

        origins = zip(texts("node"), numbers("rank"), numbers("task"), numbers("pid"), texts("device"), strict=True)
        events = [
            Event(signature, self._source, at, at, fields, 1, (), node, False, rank, task, pid, device)
            for at, fields, (node, rank, task, pid, device) in zip(places, all_fields, origins, strict=True)
        ]
        if signature.key and "message" not in signature.key:
            return zip(events, zip(*map(texts, signature.key), strict=True), strict=True)
        variants = map(variant_of, repeat(signature), all_fields) if signature.key else repeat(())
        return zip(events, variants, strict=False)
