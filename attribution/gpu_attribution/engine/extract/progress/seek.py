"""Finds the first progress line from any offset of a log on, and reads no more of it than is asked for."""

from gpu_attribution.engine.extract.lines import LineReader
from gpu_attribution.engine.extract.progress.last_steps import LONGEST_PROGRESS_LINE, Mark
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.events import Occurrence, Sample, parse_step
from gpu_attribution.engine.text.chunks import Chunk, LineCounter, line_at, line_end

_FIRST_LOOK = 256
# Only a line this near dates a sample.
_NEIGHBOURHOOD = 2048


class Page:
    """A chunk, addressed by offsets in the whole log."""

    def __init__(self, chunk: Chunk, offset: int, numbering: LineCounter, reader: LineReader) -> None:
        self.chunk = chunk
        self.shift = offset - chunk.start
        self.numbering = numbering
        self.reader = reader

    def first_from(self, offset: int) -> "Probe | None":
        buffer, stop, matcher = self.chunk.buffer, self.chunk.end, self.reader.matcher
        begin, size = max(self.chunk.start, offset - self.shift), _FIRST_LOOK
        if self.chunk.start < begin < stop:
            begin = line_end(buffer, begin - 1) + 1
        while begin < stop:
            until, end = min(stop, line_end(buffer, min(stop - 1, begin + size)) + 1), -1
            for hit in matcher.progress.ends(memoryview(buffer)[begin:until]):
                if begin + hit - 1 > end:
                    start, end = line_at(buffer, begin + hit - 1)
                    line = buffer[start : min(end, start + LONGEST_PROGRESS_LINE)]
                    if start >= begin and (found := matcher.step(line)):
                        return Probe(self, Mark(start, end, line, found[1], found[0].id))
            begin, size = until, size * 4
        return None


class Probe:
    """A progress line. It holds on to its page until it is settled."""

    __slots__ = ("_mark", "_state", "end", "kind", "offset", "position", "time")

    def __init__(self, page: Page, mark: Mark) -> None:
        self._state: Page | Sample = page
        self._mark = mark
        self.kind = mark.kind
        self.offset, self.end = mark.start + page.shift, mark.end + page.shift + 1
        self.time, self.position = page.reader.prefixes.time_of(mark.line), parse_step(mark.step)

    @property
    def is_settled(self) -> bool:
        return isinstance(self._state, Sample)

    def settle(self) -> Sample:
        if isinstance(page := self._state, Sample):
            return page
        mark, time, number = self._mark, self.time, page.numbering.at(self._mark.start)
        at = _among_neighbours(page, mark, number) if time is None else Occurrence(number, mark.line, time, time, time)
        self._state = Sample(at, mark.step, mark.kind, *page.reader.speaker_of(mark.line))
        return self._state


def _among_neighbours(page: Page, mark: Mark, number: int) -> Occurrence:
    buffer, floor = page.chunk.buffer, max(0, mark.start - _NEIGHBOURHOOD)
    floor = floor and (buffer.find(b"\n", floor, mark.start) + 1 or mark.start)
    near = buffer[floor : max(mark.end, buffer.rfind(b"\n", mark.end, mark.end + _NEIGHBOURHOOD))]
    around = Surroundings(near, page.reader.prefixes)
    return page.reader.locate(mark.line, number, (mark.start - floor, mark.end - floor), around)
