"""Searches each chunk for triggers before it is scanned.

A search needs nothing from earlier chunks and releases the GIL. So for a large log, one thread reads ahead and several
search, while the calling thread scans the results in order.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from gpu_attribution.engine.extract.fork import available_cores
from gpu_attribution.engine.extract.matcher import NoteHit, SignatureMatcher
from gpu_attribution.engine.extract.notes import NoteCollector
from gpu_attribution.engine.model.inputs import Tuning
from gpu_attribution.engine.text.chunks import Chunk, LineCounter

if TYPE_CHECKING:
    from gpu_attribution.engine.extract.bulk.shapes import SortedLines

_MIN_BYTES_FOR_THREADS = 256 * 1024


class ScannedChunk(NamedTuple):
    """What can be known about a chunk without those before it."""

    chunk: Chunk
    counter: LineCounter
    notes: list[NoteHit]
    # The offset of the last byte of each trigger. In a storm this is None, and the lines are sorted by shape instead.
    hits: list[int] | None
    storm: "SortedLines | None" = None
    may_show_progress: bool = True
    may_open_printout: bool = True


class Prefetcher:
    def __init__(self, matcher: SignatureMatcher, notes: NoteCollector, tuning: Tuning) -> None:
        self._matcher, self._notes, self._tuning = matcher, notes, tuning
        self._in_storm = False

    def search(self, chunks: Iterator[Chunk]) -> Generator[ScannedChunk, None, None]:
        for chunk in chunks:
            if self._tuning.max_search_threads and chunk.end - chunk.start >= _MIN_BYTES_FOR_THREADS:
                yield from self._search_in_threads(chunk, chunks)
                return
            yield self._search_chunk(chunk)

    def _search_in_threads(self, first: Chunk, rest: Iterator[Chunk]) -> Iterator[ScannedChunk]:
        count = min(available_cores(), self._tuning.max_search_threads)
        searchers, reader = ThreadPoolExecutor(count, "search"), ThreadPoolExecutor(1, "read")

        def read_next() -> Future[ScannedChunk] | None:
            chunk = next(rest, None)
            return searchers.submit(self._search_chunk, chunk) if chunk else None

        try:
            search: Future[ScannedChunk] | None = searchers.submit(self._search_chunk, first)
            reads = deque(reader.submit(read_next) for _ in range(count + 1))
            while search:
                yield search.result()
                search = reads.popleft().result()
                reads.append(reader.submit(read_next))
        finally:
            for pool in (reader, searchers):
                pool.shutdown(cancel_futures=True)

    def _search_chunk(self, chunk: Chunk) -> ScannedChunk:
        text, skipped = memoryview(chunk.buffer)[chunk.start : chunk.end], self._notes.skipped
        counter = LineCounter(chunk.buffer, chunk.start)
        # After one chunk of a storm, the next is likely to be one too.
        hits = None if self._in_storm else self._matcher.search(text, skipped, self._tuning.storm_hits)
        if hits is None or len(hits.triggers) >= max(1, self._tuning.storm_hits):
            if scanned := self._search_storm(chunk, counter, skipped):
                return scanned
            hits = self._matcher.search(text, skipped)
        counter.count_ahead(chunk.end)
        return ScannedChunk(chunk, counter, hits.notes, [chunk.start + hit for hit in hits.triggers])

    def _search_storm(self, chunk: Chunk, counter: LineCounter, skipped: frozenset[str]) -> ScannedChunk | None:
        """Sorts the lines by shape, and then searches only one line of each shape."""
        from gpu_attribution.engine.extract.bulk.shapes import sort_by_shape  # NumPy is slow to import

        matcher = self._matcher
        lines = sort_by_shape(chunk, matcher.triggers)
        if lines is None:
            return None
        self._in_storm = len(lines.rare) + sum(len(each.indexes) for each in lines.common) >= self._tuning.storm_hits
        counter.record(chunk.end, int(lines.newlines_before[-1]))
        notes = []
        if matcher.find_notes(lines.digest, skipped):
            notes = matcher.find_notes(memoryview(chunk.buffer)[chunk.start : chunk.end], skipped)
        progress = matcher.progress_tests_digits or matcher.progress.finds(lines.digest)
        return ScannedChunk(chunk, counter, notes, None, lines, progress, matcher.printouts.finds(lines.digest))
