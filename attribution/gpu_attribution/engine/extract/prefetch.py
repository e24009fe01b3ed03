"""Looks each chunk over before it is scanned. For a large log, other threads do that, and the reading, meanwhile."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from gpu_attribution.engine.extract.fork import available_cores
from gpu_attribution.engine.extract.matcher import Found, SignatureMatcher
from gpu_attribution.engine.extract.notes import Hits, NoteTaker
from gpu_attribution.engine.text.chunks import Chunk, LineCounter

if TYPE_CHECKING:
    from gpu_attribution.engine.extract.bulk.shapes import Shapes

_WORTH_A_THREAD = 256 * 1024


class ScannedChunk(NamedTuple):
    """What can be known of a chunk without those before it."""

    chunk: Chunk
    numbering: LineCounter
    notes: Hits
    # The offset of the last byte of each trigger; in a storm, the lines by shape instead.
    hits: list[int] | None
    shapes: "Shapes | None" = None
    may_show_progress: bool = True
    may_open_a_printout: bool = True


class Prefetcher:
    def __init__(self, matcher: SignatureMatcher, notes: NoteTaker, storm_hits: int, most: int) -> None:
        self._matcher, self._notes, self._storm_hits, self._most = matcher, notes, storm_hits, most
        self._in_storm = False

    def ahead_of(self, chunks: Iterator[Chunk]) -> Generator[ScannedChunk, None, None]:
        for chunk in chunks:
            if self._most and chunk.end - chunk.start >= _WORTH_A_THREAD:
                yield from self._in_threads(chunk, chunks)
                return
            yield self._look(chunk)

    def _in_threads(self, first: Chunk, rest: Iterator[Chunk]) -> Iterator[ScannedChunk]:
        count = min(available_cores(), self._most)
        scouts, reader = ThreadPoolExecutor(count, "scout"), ThreadPoolExecutor(1, "read")

        def read() -> Future[ScannedChunk] | None:
            return scouts.submit(self._look, chunk) if (chunk := next(rest, None)) else None

        try:
            coming: Future[ScannedChunk] | None = scouts.submit(self._look, first)
            waiting = deque(reader.submit(read) for _ in range(count + 1))
            while coming:
                yield coming.result()
                coming = waiting.popleft().result()
                waiting.append(reader.submit(read))
        finally:
            for pool in (reader, scouts):
                pool.shutdown(cancel_futures=True)

    def _look(self, chunk: Chunk) -> ScannedChunk:
        matcher, text = self._matcher, memoryview(chunk.buffer)[chunk.start : chunk.end]
        numbering = LineCounter(chunk.buffer, chunk.start)
        unwanted = self._notes.unwanted
        found = None if self._in_storm else matcher.search(text, unwanted, self._storm_hits)
        if found is None and (shapes := _shapes_of(chunk, matcher)):
            self._in_storm = len(shapes.rare) + sum(len(each.indexes) for each in shapes.common) >= self._storm_hits
            numbering.learn(chunk.end, int(shapes.numbers[-1]))
            notes = matcher.notes_in(text, unwanted) if matcher.notes_in(shapes.digest, unwanted) else []
            progress = matcher.progress_tests_digits or matcher.progress.finds(shapes.digest)
            return ScannedChunk(chunk, numbering, notes, None, shapes, progress, matcher.printouts.finds(shapes.digest))
        found = found or matcher.search(text, unwanted) or Found([], [])
        numbering.count_until(chunk.end)
        return ScannedChunk(chunk, numbering, found.notes, [chunk.start + hit for hit in found.hits])


def _shapes_of(chunk: Chunk, matcher: SignatureMatcher) -> "Shapes | None":
    from gpu_attribution.engine.extract.bulk.shapes import (
        sort_by_shape,  # NumPy is slow to import, and most logs are small
    )

    return sort_by_shape(chunk, matcher.events)
