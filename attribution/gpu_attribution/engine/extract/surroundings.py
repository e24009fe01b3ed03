"""Looks at the lines around a line: its dated neighbours, the other lines of its origin, and its traceback.

Ranks share a log, so their lines are interleaved. A `tag` is the text that marks one origin's lines, such as
`[rank3]:`. It is empty for lines that have none.
"""

import re
from collections.abc import Iterator
from itertools import islice

from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.model.signature_search import SEARCH_WINDOW_BYTES, search
from gpu_attribution.engine.text.chunks import CONTEXT_BYTES, line_at
from gpu_attribution.engine.text.patterns import compiled, required_texts
from gpu_attribution.engine.text.prefix import LINE_HEAD_BYTES, Prefixes

_LINES_BEFORE = 12
_LINES_AFTER = 40
MAX_TRACEBACK_LINES = 300
# `before` patterns are anchored at the end, so their time may be quadratic in this.
_MAX_BYTES_BEFORE = 2 * SEARCH_WINDOW_BYTES
# Only a line that holds something like `10:14` is parsed for a timestamp.
_CLOCK_HINT = re.compile(rb":\d\d(?<=\d\d:\d\d)")
_FIRST_SEARCH_BYTES = 192

# An offset inside a dated line, and that line's time.
_DatedLine = tuple[int, float]


class Surroundings:
    """Answers for one buffer. Ask about lines in order, so that no text is searched for dates twice."""

    def __init__(self, buffer: bytes, prefixes: Prefixes, traceback_start: str = "") -> None:
        self._buffer = buffer
        self._prefixes = prefixes
        self._traceback_start = traceback_start
        self._dated_above: _DatedLine | None = None
        self._dated_below: _DatedLine | None = None
        self._searched_above = self._searched_below = 0
        self._may_contain: dict[str, bool] = {}
        self._may_meet: dict[str, bool] = {}
        self._last_traceback = (-1, b"")

    def time_before(self, start: int) -> float | None:
        """The time of the nearest dated line above the offset, within CONTEXT_BYTES."""
        floor = max(self._searched_above, start - CONTEXT_BYTES)
        end, size = start, _FIRST_SEARCH_BYTES
        while end > floor:
            begin = max(floor, end - size)
            hints = list(_CLOCK_HINT.finditer(self._buffer, begin, min(start, end + 2)))
            if found := self._first_dated(reversed(hints)):
                self._dated_above = found
                break
            end, size = begin, size * 4
        self._searched_above = max(self._searched_above, start)
        return self._dated_above[1] if self._dated_above and self._dated_above[0] >= start - CONTEXT_BYTES else None

    def time_after(self, end: int) -> float | None:
        """The time of the nearest dated line below the offset, within CONTEXT_BYTES."""
        if self._dated_below is None or self._dated_below[0] < end:
            hints = _CLOCK_HINT.finditer(self._buffer, max(end, self._searched_below - 2), end + CONTEXT_BYTES)
            self._dated_below = self._first_dated(hints)
            self._searched_below = self._dated_below[0] if self._dated_below else end + CONTEXT_BYTES
        return self._dated_below[1] if self._dated_below else None

    def dated_lines(self) -> list[bytes]:
        """The lines that gave the latest answers of `time_before` and `time_after`."""
        offsets = (found[0] for found in (self._dated_above, self._dated_below) if found)
        return [self._buffer[slice(*line_at(self._buffer, offset))][:LINE_HEAD_BYTES] for offset in offsets]

    def check_conditions(self, signature: Signature, tag: bytes, bounds: tuple[int, int]) -> dict[str, bytes] | None:
        """Tests the signature's `traceback`, `before` and `after`. Returns their named groups, or None if one fails."""
        if not self.may_meet_conditions(signature):
            return None
        captured: dict[str, bytes] = {}
        for pattern, gather_lines, position in (
            (signature.traceback, self.traceback, bounds[0]),
            (signature.before, self.lines_before, bounds[0]),
            (signature.after, self._lines_after, bounds[1]),
        ):
            if pattern:
                if not (match := search(signature, pattern, gather_lines(position, tag))):
                    return None
                captured |= {name: text for name, text in match.groupdict().items() if text}
        return captured

    def may_meet_conditions(self, signature: Signature) -> bool:
        """False if no line of the buffer can meet the signature's conditions, which spares gathering any lines."""
        if signature.id not in self._may_meet:
            patterns = filter(None, (signature.traceback, signature.before, signature.after))
            self._may_meet[signature.id] = all(map(self.may_contain, patterns))
        return self._may_meet[signature.id]

    def may_contain(self, pattern: str) -> bool:
        """False if the whole buffer lacks the pattern's fixed text."""
        if pattern not in self._may_contain:
            texts = required_texts(pattern)
            self._may_contain[pattern] = not texts or any(caseless or text in self._buffer for text, caseless in texts)
        return self._may_contain[pattern]

    def head_before_redraws(self, start: int) -> bytes:
        """If `start` follows a carriage return, the head of the line that is being redrawn. Otherwise empty."""
        if start == 0 or self._buffer[start - 1] != ord("\r"):
            return b""
        begin = self._buffer.rfind(b"\n", max(0, start - CONTEXT_BYTES), start) + 1
        return self._buffer[begin : min(start, begin + LINE_HEAD_BYTES)] if start - begin < CONTEXT_BYTES else b""

    def lines_before(self, start: int, tag: bytes) -> bytes:
        lines = list(islice(self.backwards(start, tag), _LINES_BEFORE))
        return b"\n".join(reversed(lines))[-_MAX_BYTES_BEFORE:]

    def _lines_after(self, end: int, tag: bytes) -> bytes:
        return b"\n".join(line for _, line in islice(self.forwards(end, tag), _LINES_AFTER))

    def traceback(self, start: int, tag: bytes) -> bytes:
        """The frames above an exception, with the traceback's heading and the last line with any text before that."""
        if self._last_traceback[0] != start:
            lines, heading = [], compiled(self._traceback_start)
            earlier = islice(self.backwards(start, tag), MAX_TRACEBACK_LINES)
            for line in earlier:
                lines.append(line)
                if heading.search(line):
                    lines.extend(islice((line for line in earlier if line.replace(tag, b"").strip()), 1))
                    break
            self._last_traceback = start, b"\n".join(reversed(lines))
        return self._last_traceback[1]

    def _first_dated(self, hints: Iterator[re.Match[bytes]]) -> _DatedLine | None:
        start = end = 0
        for hint in hints:
            position = hint.start()
            if self._dated_below and self._dated_below[0] == position:
                return self._dated_below
            if start <= position < end and end - start < CONTEXT_BYTES:  # this line has just been tried
                continue
            start, end = line_at(self._buffer, position)
            if (time := self._prefixes.time_of(self._buffer[start:end])) is not None:
                return position, time
        return None

    def backwards(self, start: int, tag: bytes) -> Iterator[bytes]:
        """The origin's lines above the offset, the nearest first."""
        buffer, floor = self._buffer, max(0, start - CONTEXT_BYTES)
        while start > floor and (found := buffer.rfind(tag, floor, start - 1)) >= 0:
            start, end = line_at(buffer, found)
            if self._has_tag(line := buffer[start:end], tag):
                yield line[:SEARCH_WINDOW_BYTES]

    def forwards(self, end: int, tag: bytes) -> Iterator[tuple[int, bytes]]:
        """The origin's lines below the offset, each with its own offset."""
        buffer, ceiling = self._buffer, min(len(self._buffer), end + CONTEXT_BYTES)
        while end + 1 < ceiling and (found := buffer.find(tag, end + 1, ceiling)) >= 0:
            start, end = line_at(buffer, found)
            if not tag or self._has_tag(buffer[start:end], tag):
                yield start, buffer[start : min(end, start + SEARCH_WINDOW_BYTES)]

    def _has_tag(self, line: bytes, tag: bytes) -> bool:
        return tag == self._prefixes.layout(line).tag_of(line)
