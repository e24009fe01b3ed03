"""Finds progress lines without reading a whole chunk: the last few in it, or the first from any offset on.

Both searches start with a small range of bytes, and widen it until they find what they need.
"""

from typing import NamedTuple

from gpu_attribution.engine.extract.lines import LineReader
from gpu_attribution.engine.extract.matcher import SignatureMatcher
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.events import Occurrence, Sample, parse_step
from gpu_attribution.engine.text.chunks import Chunk, LineCounter, line_at, line_end

# A verdict rests on this many last steps.
STEPS_KEPT = 6

_MAX_LINE_BYTES = 1000
# The backward search gives up on further steps after this many candidate lines.
_MAX_LINES_READ = 512
_FIRST_BACKWARD_BYTES = 4096
_FIRST_FORWARD_BYTES = 256
# An undated sample is dated only by lines this near.
_NEIGHBOUR_BYTES = 2048


class ProgressLine(NamedTuple):
    # Its offsets in the chunk's buffer.
    start: int
    end: int
    line: bytes
    step: str
    # The id of the signature that it matched.
    kind: str


def find_last_steps(matcher: SignatureMatcher, chunk: Chunk, *, every: bool) -> list[ProgressLine]:
    """The lines of the chunk's last few steps, or of `every` step, the latest first."""
    buffer = chunk.buffer
    found: list[ProgressLine] = []
    steps = lines_read = 0
    stop, size = chunk.end, _FIRST_BACKWARD_BYTES
    while stop > chunk.start:
        begin = max(chunk.start, line_at(buffer, max(0, stop - size))[0])
        start = stop
        for hit in reversed(matcher.progress.ends(memoryview(buffer)[begin:stop])):
            if begin + hit > start:  # another hit in the line just read
                continue
            start, end = line_at(buffer, begin + hit - 1)
            lines_read += 1
            if line := _read_progress_line(matcher, buffer, start, end):
                steps += not found or found[-1].step != line.step
                found.append(line)
            if not every and (steps > STEPS_KEPT or (found and lines_read > _MAX_LINES_READ)):
                return found
        stop, size = begin, size * 8
    return found


class PlacedChunk(NamedTuple):
    """A chunk that is addressed by offsets in the whole log."""

    chunk: Chunk
    # Adding this to an offset in the buffer gives the offset in the log.
    shift: int
    counter: LineCounter
    reader: LineReader

    def first_from(self, offset: int) -> "Probe | None":
        """The chunk's first progress line that starts at or after the offset."""
        buffer, stop, matcher = self.chunk.buffer, self.chunk.end, self.reader.matcher
        begin, size = max(self.chunk.start, offset - self.shift), _FIRST_FORWARD_BYTES
        if self.chunk.start < begin < stop:
            begin = line_end(buffer, begin - 1) + 1
        while begin < stop:
            until, end = min(stop, line_end(buffer, min(stop - 1, begin + size)) + 1), -1
            for hit in matcher.progress.ends(memoryview(buffer)[begin:until]):
                if begin + hit - 1 > end:
                    start, end = line_at(buffer, begin + hit - 1)
                    if start >= begin and (line := _read_progress_line(matcher, buffer, start, end)):
                        return Probe(self, line)
            begin, size = until, size * 4
        return None


class Probe:
    """A progress line that may become a sample.

    Most probes are thrown away, so the line's number and origin are worked out only by `to_sample`. Until then the
    probe keeps its whole chunk in memory.
    """

    __slots__ = ("_line", "_state", "end", "kind", "offset", "position", "time")

    def __init__(self, placed: PlacedChunk, line: ProgressLine) -> None:
        self._state: PlacedChunk | Sample = placed
        self._line = line
        self.kind = line.kind
        self.offset, self.end = line.start + placed.shift, line.end + placed.shift + 1
        self.time, self.position = placed.reader.prefixes.time_of(line.line), parse_step(line.step)

    @property
    def holds_chunk(self) -> bool:
        return isinstance(self._state, PlacedChunk)

    def to_sample(self) -> Sample:
        """Completes the sample, and releases the chunk."""
        placed, found, time = self._state, self._line, self.time
        if not isinstance(placed, PlacedChunk):
            return placed
        number = placed.counter.number_at(found.start)
        if time is None:
            at = _date_by_neighbours(placed, found, number)
        else:
            at = Occurrence(number, found.line, time, time, time)
        self._state = Sample(at, found.step, found.kind, *placed.reader.origin_of(found.line))
        return self._state


def _read_progress_line(matcher: SignatureMatcher, buffer: bytes, start: int, end: int) -> ProgressLine | None:
    line = buffer[start : min(end, start + _MAX_LINE_BYTES)]
    found = matcher.find_step(line)
    return ProgressLine(start, end, line, step=found[1], kind=found[0].id) if found else None


def _date_by_neighbours(placed: PlacedChunk, found: ProgressLine, number: int) -> Occurrence:
    buffer, low = placed.chunk.buffer, max(0, found.start - _NEIGHBOUR_BYTES)
    if low:
        low = buffer.find(b"\n", low, found.start) + 1 or found.start
    high = max(found.end, buffer.rfind(b"\n", found.end, found.end + _NEIGHBOUR_BYTES))
    around = Surroundings(buffer[low:high], placed.reader.prefixes)
    return placed.reader.locate(found.line, number, (found.start - low, found.end - low), around)
