"""Finds the last few progress lines, on which a verdict rests. A chunk is searched from its end."""

from typing import NamedTuple

from gpu_attribution.engine.extract.matcher import SignatureMatcher
from gpu_attribution.engine.text.chunks import Chunk, line_at

PROGRESS_KEPT = 6
_MOST_LINES_READ = 512
_FIRST_LOOK = 4096
LONGEST_PROGRESS_LINE = 1000


class Mark(NamedTuple):
    start: int
    end: int
    line: bytes
    step: str
    # The signature that it matched.
    kind: str


def last_progress(matcher: SignatureMatcher, chunk: Chunk, *, every: bool) -> list[Mark]:
    """Progress lines, the latest first."""
    buffer = chunk.buffer
    marks: list[Mark] = []
    steps = lines_read = 0
    stop, size = chunk.end, _FIRST_LOOK
    while stop > chunk.start:
        begin = max(chunk.start, line_at(buffer, max(0, stop - size))[0])
        start = stop
        for hit in reversed(matcher.progress.ends(memoryview(buffer)[begin:stop])):
            if begin + hit > start:
                continue
            start, end = line_at(buffer, begin + hit - 1)
            lines_read += 1
            if found := matcher.step(line := buffer[start : min(end, start + LONGEST_PROGRESS_LINE)]):
                steps += not marks or marks[-1].step != found[1]
                marks.append(Mark(start, end, line, found[1], found[0].id))
            if not every and (steps > PROGRESS_KEPT or (marks and lines_read > _MOST_LINES_READ)):
                return marks
        stop, size = begin, size * 8
    return marks
