"""Scans one log, chunk by chunk."""

from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from gpu_attribution.engine.extract.folding import Folds
from gpu_attribution.engine.extract.lines import CROWDED, ENDS_ATTEMPT, LineReader
from gpu_attribution.engine.extract.notes import NoteTaker
from gpu_attribution.engine.extract.prefetch import Prefetcher, ScannedChunk
from gpu_attribution.engine.extract.printouts import PrintoutCollector
from gpu_attribution.engine.extract.progress.last_steps import PROGRESS_KEPT, Mark, last_progress
from gpu_attribution.engine.extract.progress.sampling import Rounds, Sampler
from gpu_attribution.engine.extract.progress.seek import Page, Probe
from gpu_attribution.engine.extract.reprints import ReprintSigns
from gpu_attribution.engine.extract.stamps import StampSampler
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.events import Event, Progress, Source
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.chunks import Chunk, LineCounter, line_at
from gpu_attribution.engine.text.finder import Finder

if TYPE_CHECKING:
    from gpu_attribution.engine.extract.bulk.shapes import Shapes
    from gpu_attribution.engine.extract.bulk.storms import Storm
from gpu_attribution.engine.model.inputs import Tuning

# Of one log. Memory and time follow these, and not its size.
MAX_ORIGINS, MAX_CROWDED_LINES = 400_000, 200


class Scanner:
    def __init__(
        self,
        source: Source,
        reader: LineReader,
        scope: Scope,
        tuning: Tuning,
        samplers: Sequence[Sampler | Rounds],
        picker: PrintoutCollector,
    ) -> None:
        self._source = source
        self._reader = reader
        self._tuning = tuning
        self._folds = Folds(scope)
        self._storm: Storm | None = None
        self._progress: dict[Hashable, deque[Progress]] = {}
        self.tail = b""
        self._attempt = 0
        self._samplers = samplers
        self._picker = picker
        self._notes = NoteTaker(source, reader)
        self._reprint_signs = ReprintSigns(source, reader, self._folds.events)
        self._offset = 0
        end = scope.workload.end or scope.workload.start
        self._stamps = (
            None
            if source.log_class == "job"
            else StampSampler(source, reader.prefixes, end.timestamp() if end else None)
        )

    def scan(self, chunks: Iterator[Chunk]) -> None:
        self._reader.crowded_lines = 0
        scouts = Prefetcher(self._reader.matcher, self._notes, self._tuning.storm_hits, self._tuning.max_search_threads)
        with closing(scouts.ahead_of(chunks)) as sightings:
            for seen in sightings:
                if excess := self._excess():
                    break
                self._scan(seen)
            else:
                return
        self._source.error = f"it holds more than the limit of {excess}; the rest was not read"

    def _excess(self) -> str | None:
        if len(self._folds.events) > MAX_ORIGINS and self._folds.count_speakers() > MAX_ORIGINS:
            return f"{MAX_ORIGINS:,} ranks, nodes and devices"
        if self._reader.crowded_lines > MAX_CROWDED_LINES:
            return f"{MAX_CROWDED_LINES} lines with over {CROWDED} error phrases each"
        return None

    def _scan(self, seen: ScannedChunk) -> None:
        chunk, numbering = seen.chunk, seen.numbering
        around = Surroundings(chunk.buffer, self._reader.prefixes)
        numbering.first_line = self._source.lines_read + 1
        self._picker.feed(chunk, numbering.first_line, seen.hits if seen.may_open_a_printout else [])
        marks = self._last_progress(chunk) if seen.may_show_progress else []
        self._sample(chunk, numbering, marks)
        self._notes.read(chunk, seen.notes, numbering)
        if self._stamps:
            self._stamps.read(chunk, numbering)
        start = chunk.start
        for mark in (*reversed(marks), None):
            part = Chunk(chunk.buffer, start, chunk.end if mark is None else max(start, mark.start))
            if not (seen.shapes and self._absorb(part, seen.shapes, numbering.first_line, around)):
                self._read_hits(part, _hits_in(part, seen.hits, self._reader.matcher.events), around, numbering)
            if mark:
                self._note_progress(mark, numbering.at(part.end), around)
            start = part.end
        if self._source.log_class == "job":
            self._reprint_signs.read(chunk, numbering.first_line, around, self._settle)
        self._source.lines_read = numbering.at(chunk.end) - 1
        self.tail = chunk.buffer

    def _absorb(self, part: Chunk, shapes: "Shapes", first_line: int, around: Surroundings) -> bool:
        from gpu_attribution.engine.extract.bulk.storms import Storm

        self._storm = self._storm or Storm(self._reader, self._source, self._folds)
        return self._storm.absorb(part, shapes, first_line, around)

    def _settle(self) -> None:
        if self._storm:
            self._storm.settle()

    def _sample(self, chunk: Chunk, numbering: LineCounter, marks: Sequence[Mark]) -> None:
        if marks:
            page = Page(chunk, self._offset, numbering, self._reader)
            for sampler in self._samplers:
                sampler.read(page, Probe(page, marks[0]))
        self._offset += chunk.end - chunk.start

    def finish(self) -> tuple[list[Event], list[Progress]]:
        self._source.notes = self._notes.finish()
        self._settle()
        self._reprint_signs.finish()
        return self._folds.events, [mark for marks in self._progress.values() for mark in marks]

    def _read_hits(self, part: Chunk, hits: list[int], around: Surroundings, numbering: LineCounter) -> None:
        buffer, end = part.buffer, -1
        self._settle()
        for position in hits:
            if position <= end:
                continue
            start, end = line_at(buffer, position)
            line = buffer[start:end]
            plan = self._reader.plan(line)
            if not plan.signatures:
                continue
            found = self._reader.read(plan, line, numbering.at(start), (start, end), around, self._source)
            folds = self._folds.add(found)
            if plan.ends_attempt and any(ENDS_ATTEMPT in fold.event.tags for fold in folds):
                self._end_attempt(Chunk(buffer, part.start, start), numbering.at(start))

    def _end_attempt(self, so_far: Chunk, number: int) -> None:
        around = Surroundings(so_far.buffer, self._reader.prefixes)
        for mark in reversed(last_progress(self._reader.matcher, so_far, every=False)):
            if (line := number - so_far.buffer.count(b"\n", mark.start, so_far.end)) > self._folds.progress_line:
                self._note_progress(mark, line, around)
        self._folds.close()
        self._storm = None
        self._attempt += 1

    def _last_progress(self, chunk: Chunk) -> list[Mark]:
        if self._source.log_class != "job":
            return []
        around = Surroundings(chunk.buffer, self._reader.prefixes)
        times = (around.time_before(chunk.start), around.time_after(chunk.start), around.time_before(chunk.end))
        # Where the window opens or closes inside the chunk, its last progress may be anywhere.
        return last_progress(self._reader.matcher, chunk, every=self._folds.side_of_all(filter(None, times)) is None)

    def _note_progress(self, mark: Mark, number: int, around: Surroundings) -> None:
        self._settle()
        at = self._reader.locate(mark.line, number, (mark.start, mark.end), around)
        marks = self._progress.setdefault((self._attempt, self._folds.side(at)), deque(maxlen=PROGRESS_KEPT))
        if not marks or marks[-1].step != mark.step:
            marks.append(Progress(self._source, at, mark.step))
            self._folds.progress_line = number


def _hits_in(part: Chunk, known: list[int] | None, finder: Finder) -> list[int]:
    """The offset of the last byte of each trigger."""
    if known is not None:
        return known[bisect_left(known, part.start) : bisect_left(known, part.end)]
    return [part.start + end - 1 for end in finder.ends(memoryview(part.buffer)[part.start : part.end])]
