"""Scans one log, chunk by chunk.

`Prefetcher` has already found each chunk's triggers. The scanner passes the chunk to the readers of printouts, progress
samples, notes and timestamps. Then it cuts the chunk at its last few progress lines, so that each event knows whether
the job advanced after it. The lines with triggers in each part are read and folded one by one or, in a storm, in bulk.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from gpu_attribution.engine.extract.folding import Folds
from gpu_attribution.engine.extract.lines import ENDS_ATTEMPT, MAX_TRIGGERS_PER_LINE, LineReader
from gpu_attribution.engine.extract.notes import NoteCollector
from gpu_attribution.engine.extract.prefetch import Prefetcher, ScannedChunk
from gpu_attribution.engine.extract.printouts import PrintoutCollector
from gpu_attribution.engine.extract.progress.sampling import Sampler
from gpu_attribution.engine.extract.progress.seek import STEPS_KEPT, PlacedChunk, Probe, ProgressLine, find_last_steps
from gpu_attribution.engine.extract.reprints import ReprintDetector
from gpu_attribution.engine.extract.stamps import StampSampler
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.events import Event, Progress, Source
from gpu_attribution.engine.model.inputs import Scope, Tuning
from gpu_attribution.engine.text.chunks import Chunk, LineCounter, line_at

if TYPE_CHECKING:
    from gpu_attribution.engine.extract.bulk.shapes import SortedLines
    from gpu_attribution.engine.extract.bulk.storms import Storm

# Limits for one log. Memory and time grow with these, and not with its size.
MAX_ORIGINS = 400_000
MAX_CROWDED_LINES = 200


class Scanner:
    def __init__(
        self, source: Source, reader: LineReader, scope: Scope, tuning: Tuning, samplers: Sequence[Sampler]
    ) -> None:
        self._source, self._reader, self._tuning, self._samplers = source, reader, tuning, samplers
        self.printouts = PrintoutCollector(source, reader)
        self._folds = Folds(scope)
        self._storm: Storm | None = None
        self._notes = NoteCollector(source, reader)
        self._reprints = ReprintDetector(source, reader, self._folds.events)
        self._stamps = None
        if source.log_class != "job":
            end = scope.workload.end or scope.workload.start
            self._stamps = StampSampler(source, reader.prefixes, end.timestamp() if end else None)
        # The last few steps, for each attempt in the log and each side of the window.
        self._progress: dict[tuple[int, int], deque[Progress]] = {}
        self._attempt = self._bytes_scanned = 0
        # The buffer of the last chunk.
        self.tail = b""

    def scan(self, chunks: Iterator[Chunk]) -> None:
        self._reader.crowded_lines = 0
        with closing(Prefetcher(self._reader.matcher, self._notes, self._tuning).search(chunks)) as searched:
            for each in searched:
                if limit := self._exceeded_limit():
                    self._source.error = f"it holds more than the limit of {limit}; the rest was not read"
                    return
                self._scan_chunk(each)

    def finish(self) -> tuple[list[Event], list[Progress]]:
        self._source.notes = self._notes.finish()
        self._flush_storm()
        self._reprints.finish()
        return self._folds.events, [step for steps in self._progress.values() for step in steps]

    def _exceeded_limit(self) -> str | None:
        if len(self._folds.events) > MAX_ORIGINS and self._folds.count_origins() > MAX_ORIGINS:
            return f"{MAX_ORIGINS:,} ranks, nodes and devices"
        if self._reader.crowded_lines > MAX_CROWDED_LINES:
            return f"{MAX_CROWDED_LINES} lines with over {MAX_TRIGGERS_PER_LINE} error phrases each"
        return None

    def _scan_chunk(self, scanned: ScannedChunk) -> None:
        chunk, counter, is_job_log = scanned.chunk, scanned.counter, self._source.log_class == "job"
        around = Surroundings(chunk.buffer, self._reader.prefixes, self._reader.ruleset.report_forms.traceback_start)
        first_line = counter.first_line = self._source.lines_read + 1
        self.printouts.read(chunk, first_line, scanned.hits if scanned.may_open_printout else [])
        steps = self._last_steps(chunk) if is_job_log and scanned.may_show_progress else []
        if steps:
            placed = PlacedChunk(chunk, self._bytes_scanned - chunk.start, counter, self._reader)
            for sampler in self._samplers:
                sampler.read(placed, Probe(placed, steps[0]))
        self._notes.read(chunk, scanned.notes, counter)
        if self._stamps:
            self._stamps.read(chunk, counter)
        start = chunk.start
        for step in (*reversed(steps), None):
            part = Chunk(chunk.buffer, start, chunk.end if step is None else max(start, step.start))
            if not (scanned.storm and self._fold_in_bulk(part, scanned.storm, first_line, around)):
                self._fold_each_line(part, self._hits_in(part, scanned.hits), around, counter)
            if step:
                self._record_step(step, counter.number_at(part.end), around)
            start = part.end
        if is_job_log:
            self._reprints.read(chunk, first_line, around, self._flush_storm)
        self._source.lines_read = counter.number_at(chunk.end) - 1
        self._bytes_scanned += chunk.end - chunk.start
        self.tail = chunk.buffer

    def _hits_in(self, part: Chunk, chunk_hits: list[int] | None) -> list[int]:
        """The offset of the last byte of each trigger. In a storm the chunk's hits are not known yet."""
        if chunk_hits is not None:
            return chunk_hits[bisect_left(chunk_hits, part.start) : bisect_left(chunk_hits, part.end)]
        ends = self._reader.matcher.triggers.ends(memoryview(part.buffer)[part.start : part.end])
        return [part.start + end - 1 for end in ends]

    def _fold_each_line(self, part: Chunk, hits: list[int], around: Surroundings, counter: LineCounter) -> None:
        buffer, end = part.buffer, -1
        self._flush_storm()
        for position in hits:
            if position <= end:  # another trigger in the line just read
                continue
            start, end = line_at(buffer, position)
            line = buffer[start:end]
            plan = self._reader.plan(line)
            if not plan.signatures:
                continue
            number = counter.number_at(start)
            folds = self._folds.add(self._reader.read(plan, line, number, (start, end), around, self._source))
            if plan.ends_attempt and any(ENDS_ATTEMPT in fold.event.tags for fold in folds):
                self._end_attempt(Chunk(buffer, part.start, start), number)

    def _fold_in_bulk(self, part: Chunk, lines: "SortedLines", first_line: int, around: Surroundings) -> bool:
        from gpu_attribution.engine.extract.bulk.storms import Storm  # NumPy is slow to import

        self._storm = self._storm or Storm(self._reader, self._source, self._folds)
        return self._storm.fold(part, lines, first_line, around)

    def _flush_storm(self) -> None:
        if self._storm:
            self._storm.flush()

    def _end_attempt(self, so_far: Chunk, number: int) -> None:
        """Records the last steps of the attempt that ends at line `number`, and starts the next attempt."""
        around = Surroundings(so_far.buffer, self._reader.prefixes)
        for step in reversed(find_last_steps(self._reader.matcher, so_far, every=False)):
            line = number - so_far.buffer.count(b"\n", step.start, so_far.end)
            if line > self._folds.progress_line:
                self._record_step(step, line, around)
        self._folds.close()
        self._storm = None
        self._attempt += 1

    def _last_steps(self, chunk: Chunk) -> list[ProgressLine]:
        around = Surroundings(chunk.buffer, self._reader.prefixes)
        times = (around.time_before(chunk.start), around.time_after(chunk.start), around.time_before(chunk.end))
        # If the window opens or closes inside the chunk, the last steps of each side may be anywhere in it.
        return find_last_steps(self._reader.matcher, chunk, every=self._folds.common_side(times) is None)

    def _record_step(self, step: ProgressLine, number: int, around: Surroundings) -> None:
        self._flush_storm()
        at = self._reader.locate(step.line, number, (step.start, step.end), around)
        kept = self._progress.setdefault((self._attempt, self._folds.side(at)), deque(maxlen=STEPS_KEPT))
        if not kept or kept[-1].step != step.step:
            kept.append(Progress(self._source, at, step.step))
            self._folds.progress_line = number
