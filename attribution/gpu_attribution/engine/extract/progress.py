"""Finds the lines that report a training step without reading most of them: a chunk's last few, and a log's sample.

Reviews measure the job's speed from the sample. Samplers jump to byte offsets and read the first progress line there,
so the cost hardly depends on the log's size. The offsets are those of the whole log, so the cuts between chunks change
nothing. Each search starts with a small range of bytes, and widens it until it finds what it needs.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise, takewhile
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine.extract.lines import LineReader
from gpu_attribution.engine.extract.matcher import SignatureMatcher
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.events import Occurrence, Sample, Source, parse_step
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

# A step that takes this much longer than usual is a pause.
_MIN_PAUSE_SECONDS = 20
_RECENT_STEP_TIMES = 5
_FIRST_STRIDE_BYTES = 64
# The text between two samples is held for bisection, so this limit bounds memory.
_MAX_STRIDE_BYTES = 8 * 1024 * 1024
_MAX_LINES_OF_OTHER_KINDS = 8
_MAX_DETAILED_LOGS = 16

_MAX_RANK_GROUPS = 8
_MAX_LINES_PER_GROUP = 4096
# A group starts anywhere within a step, so it needs two steps to include every rank.
_STEPS_PER_GROUP = 2
_MIN_GROUP_STRIDE_BYTES = 4096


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


class _Break(NamedTuple):
    """A pause, or a step number that goes back, between two neighbouring progress lines."""

    seconds: float
    before: Probe
    after: Probe


class SeriesSampler:
    """Samples the steps from the first progress line to the last.

    A short log is kept whole. In a longer one, each sample is the first progress line one stride after the previous
    sample. Whenever there are too many samples, every other one is dropped and the stride at least doubles. Where two
    samples show a break, bisection finds the lines on either side of it, and the longest breaks are kept too.
    """

    def __init__(self, max_samples: int, max_breaks: int) -> None:
        self._max_samples, self._max_breaks = max_samples, max_breaks
        self._kept: list[Probe] = []
        self._breaks: list[_Break] = []
        # The chunks since the previous sample.
        self._chunks: list[PlacedChunk] = []
        self._step_times: deque[float] = deque(maxlen=_RECENT_STEP_TIMES)
        self._previous: Probe | None = None
        self._last: Probe | None = None
        self._next_offset = self._stride = 0

    def read(self, chunk: PlacedChunk, last: Probe) -> None:
        """`last` is the chunk's last progress line."""
        self._chunks.append(chunk)
        self._last = last
        while self._next_offset <= last.offset and (probe := chunk.first_from(self._next_offset)):
            self._keep(probe)
        for probe in (*takewhile(attrgetter("holds_chunk"), reversed(self._kept)), *self._break_lines()):
            probe.to_sample()

    def finish(self) -> list[Sample]:
        if not self._last:
            return []
        if self._previous and self._last.offset > self._previous.offset:
            self._look_for_break(self._previous, self._last)
        probes = {probe.offset: probe for probe in (*self._kept, *self._break_lines(), self._last)}
        return [probes[offset].to_sample() for offset in sorted(probes)]

    def _break_lines(self) -> list[Probe]:
        return [probe for each in self._breaks for probe in (each.before, each.after)]

    def _keep(self, probe: Probe) -> None:
        if self._previous:
            self._look_for_break(self._previous, probe)
        self._previous, self._chunks = probe, self._chunks[-1:]
        self._kept.append(probe)
        if len(self._kept) > self._max_samples:
            self._kept = self._kept[::2]
            usual_gap = int(median(after.offset - before.offset for before, after in pairwise(self._kept)))
            self._stride = min(_MAX_STRIDE_BYTES, max(_FIRST_STRIDE_BYTES, 2 * self._stride, usual_gap - 1))
        self._next_offset = max(probe.end, probe.offset + self._stride)

    def _look_for_break(self, before: Probe, after: Probe) -> None:
        if not self._max_breaks or before.kind != after.kind:
            return
        is_full = len(self._breaks) == self._max_breaks
        threshold = min(each.seconds for each in self._breaks) if is_full else _MIN_PAUSE_SECONDS
        if self._seconds_lost(before, after) > threshold:
            neighbours = self._bisect(before, after)
            if (seconds := self._seconds_lost(*neighbours)) > threshold:
                if is_full:
                    self._breaks.remove(min(self._breaks, key=attrgetter("seconds")))
                self._breaks.append(_Break(seconds, *neighbours))
        if (steps := _steps_between(before, after)) and before.time and after.time:
            self._step_times.append((after.time - before.time) / steps)

    def _seconds_lost(self, before: Probe, after: Probe) -> float:
        """The time between two lines that their steps do not account for. A step that goes back is always a break."""
        elapsed = after.time - before.time if before.time and after.time else 0
        if after.position < before.position:
            return _MIN_PAUSE_SECONDS + 1 + max(0, elapsed)
        return elapsed - _steps_between(before, after) * (median(self._step_times) if self._step_times else 0)

    def _bisect(self, before: Probe, after: Probe) -> tuple[Probe, Probe]:
        """Narrows a break down to neighbouring lines, always taking the half that lost more time."""
        ceiling = after.offset
        while before.end < ceiling:
            middle = (before.end + ceiling) // 2
            probe = self._first_of_kind(before.kind, middle, ceiling)
            if probe is None:
                ceiling = middle
                continue
            first_half_lost_more = self._seconds_lost(before, probe) >= self._seconds_lost(probe, after)
            if probe.position < before.position or (probe.position <= after.position and first_half_lost_more):
                after, ceiling = probe, middle
            else:
                before = probe
        return before, after

    def _first_of_kind(self, kind: str, offset: int, ceiling: int) -> Probe | None:
        for _ in range(_MAX_LINES_OF_OTHER_KINDS):
            probe = next(filter(None, (chunk.first_from(offset) for chunk in self._chunks)), None)
            if probe is None or probe.offset >= ceiling:
                break
            if probe.kind == kind:
                return probe
            offset = probe.end
        return None


class RankSampler:
    """Keeps every rank's line for a few steps of a log that many ranks share, so that the ranks can be compared.

    It takes groups of consecutive progress lines. Their offsets grow by 1.5x, so that a long log needs few of them.
    """

    def __init__(self) -> None:
        self._groups: deque[list[Sample]] = deque(maxlen=_MAX_RANK_GROUPS)
        self._group: list[Probe] = []
        self._steps: set[tuple[float, ...]] = set()
        self._first_offset: int | None = None
        self._next_offset = 0

    def read(self, chunk: PlacedChunk, last: Probe) -> None:
        while self._next_offset <= last.offset and (probe := chunk.first_from(self._next_offset)):
            if self._first_offset is None:
                self._first_offset = probe.offset
            self._steps.add(probe.position)
            self._next_offset = probe.end
            if len(self._steps) > _STEPS_PER_GROUP or len(self._group) == _MAX_LINES_PER_GROUP:
                self._close_group()
                self._next_offset += max(_MIN_GROUP_STRIDE_BYTES, (probe.offset - self._first_offset) // 2)
            else:
                self._group.append(probe)
        for probe in self._group:
            probe.to_sample()

    def finish(self) -> list[Sample]:
        self._close_group()
        return [sample for group in self._groups for sample in group]

    def _close_group(self) -> None:
        # With two ranks or fewer, there is nothing to compare.
        if len(self._group) > 2 * _STEPS_PER_GROUP:
            self._groups.append([probe.to_sample() for probe in self._group])
        self._group, self._steps = [], set()


class LastStepSampler:
    """Keeps the log's last progress line, with its chunk, so that the lines around it can be read at the end."""

    def __init__(self) -> None:
        self.found: tuple[PlacedChunk, Probe] | None = None

    def read(self, chunk: PlacedChunk, last: Probe) -> None:
        self.found = chunk, last


Sampler = SeriesSampler | RankSampler | LastStepSampler


class SampleBudget:
    """Thousands of ranks may log the same steps, so only the first few logs by name keep detailed samples."""

    def __init__(self) -> None:
        # Each log that has detailed samples, with the coarse ones that it gets back if it loses its place.
        self._detailed: dict[Source, list[Sample]] = {}

    @contextmanager
    def samplers_for(self, source: Source) -> Iterator[list[Sampler]]:
        """Yields the samplers to scan a log with, and then stores their samples on its source."""
        has_room = len(self._detailed) < _MAX_DETAILED_LOGS
        is_detailed = has_room or any(source.sort_key < other.sort_key for other in self._detailed)
        coarse = SeriesSampler(max_samples=16, max_breaks=0)
        fine, ranks = SeriesSampler(max_samples=512, max_breaks=64), RankSampler()
        yield [coarse, fine, ranks] if is_detailed else [coarse]
        source.samples = coarse_samples = coarse.finish()
        if is_detailed and coarse_samples:
            self._detailed[source] = coarse_samples
            source.samples, source.rank_samples = fine.finish(), ranks.finish()
        self._trim()

    def merge(self, other: "SampleBudget") -> None:
        self._detailed |= other._detailed
        self._trim()

    def _trim(self) -> None:
        while len(self._detailed) > _MAX_DETAILED_LOGS:
            last = max(self._detailed, key=attrgetter("sort_key"))
            last.samples, last.rank_samples = self._detailed.pop(last), ()


def _steps_between(before: Probe, after: Probe) -> float:
    """0 unless both lines are of one epoch, that is, their positions differ only in the last number."""
    if not before.position or not after.position or before.position[:-1] != after.position[:-1]:
        return 0
    return max(0, after.position[-1] - before.position[-1])
