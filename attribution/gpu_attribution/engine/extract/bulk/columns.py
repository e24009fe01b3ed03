"""Reads many lines of one shape at once, a column at a time. Each gives the events that `LineReader.read` would."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import repeat

import numpy as np

from gpu_attribution.engine.extract.bulk.shapes import Alike, Numbers, Rows, Shapes, are_alike
from gpu_attribution.engine.extract.lines import MAX_QUOTE_BYTES, Found, LineReader, Match, Plan, decoded, variant_of
from gpu_attribution.engine.extract.reports import is_continuation
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.text.chunks import CONTEXT_BYTES

# In place of a neighbour's time, where it takes a search to tell.
_UNCLEAR = -1.0


class Columns:
    """Of one chunk. It is quickest to read the dated shapes first, as they date the others."""

    def __init__(
        self, reader: LineReader, source: Source, buffer: bytes, shapes: Shapes, first_line: int, around: Surroundings
    ) -> None:
        self._reader, self._prefixes, self._source = reader, reader.prefixes, source
        self._buffer, self._shapes, self._first_line = buffer, shapes, first_line
        self._text = np.frombuffer(buffer, np.uint8)
        self._around = around
        self._times: dict[int, float | None] = {}

    def read(self, plan: Plan, lines: Alike) -> list[Found | None] | None:
        """None for the lines, or for one of them, that must be read one by one."""
        matches, starts = self._plain_matches(plan), self._shapes.starts[lines.indexes]
        if (
            not matches
            or (self._text[starts - 1] == ord("\r")).any()
            or is_continuation(lines.rows[0].tobytes(), self._source)
        ):
            return None
        places = self._places(plan, lines)
        each_match = [self._events(match, lines.rows, places) for match in matches]
        found: list[Found | None] = list(zip(*each_match, strict=True))
        for row in [row for row, at in enumerate(places) if at.earliest == _UNCLEAR or at.latest == _UNCLEAR]:
            found[row] = None
        return found

    def _plain_matches(self, plan: Plan) -> list[Match] | None:
        """Those that give an event; None if that depends on a line's digits, or on other lines."""
        chosen, explained = [], False
        for match in self._reader.counted(plan, b"", self._source) if plan.matches else ():
            signature = match.signature
            if explained and signature.role != "fact":
                continue
            if signature.role != "noise":
                if signature.has_conditions and not self._around.may_meet(signature):
                    continue
                if signature.has_conditions or signature.decoder or "time" in match.groups or match.form != "report":
                    return None
                chosen.append(match)
            explained = explained or signature.role != "fact"
        return chosen

    def _places(self, plan: Plan, lines: Alike) -> list[Occurrence]:
        texts, layout = texts_in(lines.rows, slice(-1)), plan.layout
        numbers = (self._shapes.numbers[lines.indexes] + self._first_line).tolist()
        uptimes = map(layout.uptime_of, texts) if layout.uptime else repeat(None)
        if layout.stamp:
            times = list(map(self._prefixes.time, texts, repeat(layout)))
            self._times.update(zip(lines.indexes.tolist(), times, strict=True))
            dates = [_UNCLEAR if time is None else time for time in times]
            return list(map(Occurrence, numbers, texts, times, dates, dates, uptimes))
        earliest, latest = self._neighbours(lines.indexes)
        latest = [
            None if one and other and _UNCLEAR < other < one else other
            for one, other in zip(earliest, latest, strict=True)
        ]
        return list(map(Occurrence, numbers, texts, repeat(None), earliest, latest, uptimes))

    def _neighbours(self, indexes: Numbers) -> tuple[list[float | None], list[float | None]]:
        starts, ends, hints = self._shapes.starts[indexes], self._shapes.ends[indexes], self._hints
        above, below = hints[hints.searchsorted(starts) - 1], hints[hints.searchsorted(ends)]
        return self._times_at(above, starts - above), self._times_at(below, below - ends)

    @cached_property
    def _hints(self) -> Numbers:
        """Each colon between two pairs of digits, as `Surroundings` seeks them; and one out of reach at either end."""
        colons = np.flatnonzero(self._text[2:-2] == ord(":")) + 2
        for shift in (1, -1, 2, -2):
            colons = colons[self._text[colons + shift] - np.uint8(ord("0")) <= 9]
        return np.concatenate(([-2 * CONTEXT_BYTES], colons, [len(self._text) + 2 * CONTEXT_BYTES]))

    def _times_at(self, hints: Numbers, distances: Numbers) -> list[float | None]:
        starts, ends = self._shapes.starts, self._shapes.ends
        lines = starts.searchsorted(hints, "right") - 1
        whole = (lines >= 0) & (hints < ends[lines]) & (ends[lines] - starts[lines] <= MAX_QUOTE_BYTES)
        lines[~whole | (distances > CONTEXT_BYTES // 2)] = -1
        for line in set(lines.tolist()) - self._times.keys() - {-1}:
            self._times[line] = self._prefixes.time_of(self._buffer[starts[line] : ends[line]])
        known, out_of_reach = map(self._times.get, lines.tolist()), (distances > CONTEXT_BYTES).tolist()
        return [None if far else time or _UNCLEAR for time, far in zip(known, out_of_reach, strict=True)]

    def _events(self, match: Match, rows: Rows, places: list[Occurrence]) -> Iterator[tuple[Event, Hashable]]:
        signature, count = match.signature, len(places)
        alike, columns = dict(match.alike), dict[str, list[str]]()
        for name, span in match.varying:
            if are_alike(rows, span):
                alike[name] = decoded(rows[0, span].tobytes())
            else:
                columns[name] = list(map(decoded, texts_in(rows, span)))
        fields = [alike.copy() for _ in places]
        for name, column in columns.items():
            for own, text in zip(fields, column, strict=True):
                own[name] = text

        def texts(name: str) -> Sequence[str | None]:
            return columns.get(name) or [alike.get(name)] * count

        def numbers(name: str) -> Sequence[int | None]:
            # Digits are alike in a shape, so what is a number in one line is one in all.
            is_number = alike.get(name, "").isdecimal()
            return list(map(int, columns.get(name) or [alike[name]] * count)) if is_number else [None] * count

        speakers = zip(texts("node"), numbers("rank"), numbers("task"), numbers("pid"), texts("device"), strict=True)
        events = [
            Event(signature, self._source, at, at, own, 1, (), node, False, rank, task, pid, device)
            for at, own, (node, rank, task, pid, device) in zip(places, fields, speakers, strict=True)
        ]
        if signature.key and "message" not in signature.key:
            return zip(events, zip(*map(texts, signature.key), strict=True), strict=True)
        return zip(events, map(variant_of, repeat(signature), fields) if signature.key else repeat(()), strict=False)


def texts_in(rows: Rows, columns: slice | Sequence[int]) -> list[bytes]:
    part = np.ascontiguousarray(rows[:, columns])
    return part.view(f"V{part.shape[1]}").ravel().tolist() if part.size else [b""] * len(rows)
