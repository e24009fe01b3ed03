"""What lies around a line: its dated neighbours, its speaker's other lines, its traceback."""

import re
from collections.abc import Iterator
from itertools import islice

from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.model.signature_search import SEARCH_WINDOW_BYTES
from gpu_attribution.engine.text.chunks import CONTEXT_BYTES, line_at
from gpu_attribution.engine.text.patterns import required_texts
from gpu_attribution.engine.text.prefix import LINE_HEAD_BYTES, Prefixes

_LINES_BEFORE = 12
_LINES_AFTER = 40
_MOST_TRACEBACK_LINES = 300
# Patterns on these lines are anchored at the end, so their time may grow with the square of this.
_MOST_BYTES_BEFORE = 2 * SEARCH_WINDOW_BYTES
TRACEBACK_START = b"Traceback (most recent call last)"
_CLOCK_HINT = re.compile(rb":\d\d(?<=\d\d:\d\d)")
_FIRST_LOOK = 192


class Surroundings:
    def __init__(self, buffer: bytes, prefixes: Prefixes) -> None:
        self._buffer = buffer
        self._prefixes = prefixes
        # Lines are asked about in order, so each stretch of the buffer is searched for dates only once.
        self._behind: tuple[int, float] | None = None
        self._searched_behind = 0
        self._ahead: tuple[int, float] | None = None
        self._searched_ahead = 0
        self._may_hold: dict[str, bool] = {}
        self._may_meet: dict[str, bool] = {}
        self._traceback = (-1, b"")

    def time_before(self, start: int) -> float | None:
        floor = max(self._searched_behind, start - CONTEXT_BYTES)
        end, size = start, _FIRST_LOOK
        while end > floor:
            begin = max(floor, end - size)
            hints = list(_CLOCK_HINT.finditer(self._buffer, begin, min(start, end + 2)))
            if found := self._first_dated(reversed(hints)):
                self._behind = found
                break
            end, size = begin, size * 4
        self._searched_behind = max(self._searched_behind, start)
        return self._behind[1] if self._behind and self._behind[0] >= start - CONTEXT_BYTES else None

    def time_after(self, end: int) -> float | None:
        if self._ahead is None or self._ahead[0] < end:
            hints = _CLOCK_HINT.finditer(self._buffer, max(end, self._searched_ahead - 2), end + CONTEXT_BYTES)
            self._ahead = self._first_dated(hints)
            self._searched_ahead = self._ahead[0] if self._ahead else end + CONTEXT_BYTES
        return self._ahead[1] if self._ahead else None

    def dated_lines(self) -> list[bytes]:
        """The lines that gave the latest answers of `time_before` and `time_after`."""
        places = (found[0] for found in (self._behind, self._ahead) if found)
        return [self._buffer[slice(*line_at(self._buffer, place))][:LINE_HEAD_BYTES] for place in places]

    def may_meet(self, signature: Signature) -> bool:
        """False if no line of the buffer can meet the signature's conditions."""
        known = self._may_meet.get(signature.id)
        if known is None:
            patterns = filter(None, (signature.traceback, signature.before, signature.after))
            known = self._may_meet[signature.id] = all(map(self.may_hold, patterns))
        return known

    def may_hold(self, pattern: str) -> bool:
        """False if the whole buffer lacks the fixed text of a pattern, which spares gathering lines to try it on."""
        if pattern not in self._may_hold:
            texts = required_texts(pattern)
            self._may_hold[pattern] = not texts or any(caseless or text in self._buffer for text, caseless in texts)
        return self._may_hold[pattern]

    def before_redraws(self, start: int) -> bytes:
        """The head of the line, if a carriage return came before `start`."""
        if start == 0 or self._buffer[start - 1] != ord("\r"):
            return b""
        begin = self._buffer.rfind(b"\n", max(0, start - CONTEXT_BYTES), start) + 1
        return self._buffer[begin : min(start, begin + LINE_HEAD_BYTES)] if start - begin < CONTEXT_BYTES else b""

    def lines_before(self, start: int, tag: bytes) -> bytes:
        return b"\n".join(reversed(list(islice(self._backwards(start, tag), _LINES_BEFORE))))[-_MOST_BYTES_BEFORE:]

    def lines_after(self, end: int, tag: bytes) -> bytes:
        return b"\n".join(islice(self._forwards(end, tag), _LINES_AFTER))

    def traceback(self, start: int, tag: bytes) -> bytes:
        """The speaker's frames above an exception, from the line before `Traceback` if that is there."""
        if self._traceback[0] == start:
            return self._traceback[1]
        lines = []
        earlier = islice(self._backwards(start, tag), _MOST_TRACEBACK_LINES)
        for line in earlier:
            lines.append(line)
            if TRACEBACK_START in line:
                lines.extend(islice((line for line in earlier if line.replace(tag, b"").strip()), 1))
                break
        self._traceback = start, b"\n".join(reversed(lines))
        return self._traceback[1]

    def _first_dated(self, hints: Iterator[re.Match[bytes]]) -> tuple[int, float] | None:
        for hint in hints:
            position = hint.start()
            if self._ahead and self._ahead[0] == position:
                return self._ahead
            start, end = line_at(self._buffer, position)
            if (time := self._prefixes.time_of(self._buffer[start:end])) is not None:
                return position, time
        return None

    def _backwards(self, start: int, tag: bytes) -> Iterator[bytes]:
        buffer, floor = self._buffer, max(0, start - CONTEXT_BYTES)
        while start > floor and (found := buffer.rfind(tag, floor, start - 1)) >= 0:
            start, end = line_at(buffer, found)
            if self._speaks(line := buffer[start:end], tag):
                yield line[:SEARCH_WINDOW_BYTES]

    def _forwards(self, end: int, tag: bytes) -> Iterator[bytes]:
        buffer, ceiling = self._buffer, min(len(self._buffer), end + CONTEXT_BYTES)
        while end + 1 < ceiling and (found := buffer.find(tag, end + 1, ceiling)) >= 0:
            start, end = line_at(buffer, found)
            if not tag or self._speaks(buffer[start:end], tag):
                yield buffer[start : min(end, start + SEARCH_WINDOW_BYTES)]

    def _speaks(self, line: bytes, tag: bytes) -> bool:
        span = self._prefixes.layout(line).tag
        return tag == (line[span] if span else b"")
