"""Samples a log's timestamps while it is scanned, so that `dating` can work out the log's zone and years.

The result is a list of *stretches*: runs of lines over which time goes forward. A *break* between two stretches is a
step back (the end of summer time), a change of the written offset, or a jump that may be the turn of a year.
"""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from gpu_attribution.engine.model.events import Occurrence, Source, Stamp, Stretch
from gpu_attribution.engine.text.chunks import Chunk, LineCounter
from gpu_attribution.engine.text.clock import DAY, HOUR, written_offset
from gpu_attribution.engine.text.prefix import LINE_HEAD_BYTES, Prefixes

# A longer step between two lines, either way, may hide the turn of a year. A shorter one back is lines out of order.
JUMP = 35 * DAY

# A shorter step back is a late line or a corrected clock, and not the end of summer time.
_MIN_STEP_BACK_SECONDS = 120
_SAMPLES_PER_CHUNK = 12
# A log of several hosts is sampled more densely, to find each host's uptime.
_SAMPLES_PER_CHUNK_OF_HOSTS = 64
# The top of a log gets extra samples, because a few old lines may stand there.
_FIRST_SAMPLE_OFFSETS = (0, 2**8, 2**10, 2**12, 2**14)
_MAX_READS_PER_CHUNK = 2000
_MAX_UNDATED_LINES = 4
# With more stretches than this, the log's lines are in no order, and only jumps are still recorded.
_MAX_STRETCHES = 64
_MAX_JUMPS = 256
# Samples this close in time cannot hide a step back of an hour between them.
_CLOSE_SECONDS = 600
# The kernel prints the epoch when it sets its clock, and in each audit record.
_KERNEL_EPOCH = re.compile(
    rb"\] (?:audit: type=\d+ audit|[\w :.-]{1,40}setting system clock to [^(\n]{1,40})\((\d{10})\b"
)
_EPOCH_SEARCH_BYTES = 64 * 1024
_TIME_OF_DAY = re.compile(rb"[^:]{0,48}(?<!\d)\d\d:\d\d(?::\d\d(?!\d)|\])")


class _Sample(NamedTuple):
    offset: int
    stamp: Stamp


def looks_dated(line: bytes) -> bool:
    """Whether a time of day stands near the start of the line."""
    return bool(_TIME_OF_DAY.match(line))


def stamp_of(line: bytes, prefixes: Prefixes, number: int = 0) -> Stamp | None:
    layout = prefixes.layout(line)
    if (time := prefixes.time_of(line, layout)) is None:
        return None
    parts = layout.stamp_parts
    return Stamp(
        line=number,
        time=time,
        has_zone="zone" in parts or "epoch" in parts,
        has_year="year" in parts or "epoch" in parts,
        offset=written_offset(line[parts["zone"]]) if "zone" in parts else None,
        host=layout.node_of(line),
    )


def job_log_stretches(lines: Iterable[Occurrence], prefixes: Prefixes) -> list[Stretch]:
    """Ranks flush their output in any order, so each dated line of a job's log is a stretch of its own."""
    stamps = (stamp_of(at.raw, prefixes, at.line) for at in sorted(lines, key=lambda at: at.line))
    return [Stretch(stamp, stamp) for stamp in stamps if stamp]


class StampSampler:
    """Finds the stretches and uptimes of a system log. It reads a few lines of each chunk, and bisects for breaks."""

    def __init__(self, source: Source, prefixes: Prefixes, job_end: float | None) -> None:
        self._source = source
        self._prefixes = prefixes
        self._stretches: list[Stretch] = []
        source.stretches = self._stretches
        # The job's end, if summer time may end around then.
        self._possible_clock_change = job_end if job_end and _summer_time_may_end(job_end) else None
        self._reads_left = self._steps_back = 0

    def read(self, chunk: Chunk, counter: LineCounter) -> None:
        buffer, starts = chunk.buffer, self._line_starts(chunk)
        self._reads_left = _MAX_READS_PER_CHUNK
        previous: _Sample | None = None
        for start in starts:
            if previous and start <= previous.offset:
                continue
            # With a year and a zone in each stamp, only a change of offset matters, and the chunk's ends show that.
            if previous and previous.stamp.has_zone and previous.stamp.has_year and start != starts[-1]:
                continue
            if sample := self._first_dated(buffer, start, chunk.end):
                between = self._bisect(buffer, previous, sample) if previous else []
                for each in (*between, sample):
                    self._add(each, counter)
                previous = sample
        self._record_uptimes(buffer, starts, counter)
        if not self._stretches:
            self._record_epoch(chunk)

    def _line_starts(self, chunk: Chunk) -> list[int]:
        count = _SAMPLES_PER_CHUNK_OF_HOSTS if len(self._source.hosts) > 1 else _SAMPLES_PER_CHUNK
        offsets = [*range(chunk.start, chunk.end, (chunk.end - chunk.start) // count + 1), chunk.end - 1]
        if not self._stretches:
            offsets += [chunk.start + offset for offset in _FIRST_SAMPLE_OFFSETS]
        starts = {chunk.buffer.rfind(b"\n", chunk.start, offset) + 1 for offset in offsets if offset < chunk.end}
        return sorted({max(chunk.start, start) for start in starts})

    def _first_dated(self, buffer: bytes, start: int, stop: int) -> _Sample | None:
        for _ in range(_MAX_UNDATED_LINES):
            if start >= stop:
                break
            self._reads_left -= 1
            line = _line_head(buffer, start)
            if stamp := stamp_of(line, self._prefixes):
                return _Sample(start, stamp)
            self._source.has_unread_dates |= looks_dated(line)
            start = buffer.find(b"\n", start, stop) + 1 or stop
        return None

    def _bisect(self, buffer: bytes, low: _Sample, high: _Sample, *, halved: bool = False) -> list[_Sample]:
        """Takes enough samples between two others to put each break between neighbouring lines."""
        is_suspect = self._may_hide_break(low.stamp, high.stamp)
        # Two samples that seem close may have the whole repeated hour between them. Halving once more shows that.
        must_halve = is_suspect or (not halved and self._is_near_clock_change(low.stamp, high.stamp))
        if self._reads_left <= 0 or not must_halve:
            return []
        start = buffer.rfind(b"\n", low.offset, (low.offset + high.offset) // 2) + 1
        start = start or buffer.find(b"\n", low.offset) + 1
        if not (start and (middle := self._first_dated(buffer, start, high.offset))):
            return []
        above = self._bisect(buffer, low, middle, halved=not is_suspect)
        return [*above, middle, *self._bisect(buffer, middle, high, halved=not is_suspect)]

    def _is_break(self, before: Stamp, after: Stamp) -> bool:
        step, count = after.time - before.time, len(self._stretches)
        if abs(step) > JUMP and not (before.has_year and after.has_year):
            return count < _MAX_STRETCHES + _MAX_JUMPS
        goes_back = not after.has_zone and -HOUR <= step < -_MIN_STEP_BACK_SECONDS
        return count < _MAX_STRETCHES and (goes_back or before.offset != after.offset)

    def _may_hide_break(self, before: Stamp, after: Stamp) -> bool:
        if self._is_break(before, after):
            return True
        step = after.time - before.time
        # Without a year, a step back of any size may be a step forward by nearly a year.
        if not after.has_year and step < -HOUR and len(self._stretches) < _MAX_STRETCHES:
            self._steps_back += 1
            return self._steps_back <= _MAX_READS_PER_CHUNK
        return step > _CLOSE_SECONDS and self._is_near_clock_change(before, after)

    def _is_near_clock_change(self, before: Stamp, after: Stamp) -> bool:
        time = self._possible_clock_change
        return time is not None and not after.has_zone and before.time - DAY < time < after.time + DAY

    def _add(self, sample: _Sample, counter: LineCounter) -> None:
        if self._stretches and not self._is_break(self._stretches[-1].last, sample.stamp):
            self._stretches[-1] = Stretch(self._stretches[-1].first, sample.stamp)
        else:
            stamp = sample.stamp._replace(line=counter.number_at(sample.offset))
            self._stretches.append(Stretch(stamp, stamp))

    def _record_uptimes(self, buffer: bytes, starts: list[int], counter: LineCounter) -> None:
        """Keeps each host's last sampled line that has an uptime."""
        seen: set[str | None] = set()
        for start in reversed(starts):
            line = _line_head(buffer, start)
            layout = self._prefixes.layout(line)
            if layout.uptime and (host := layout.node_of(line)) not in seen:
                seen.add(host)
                time, uptime = self._prefixes.time_of(line, layout), layout.uptime_of(line)
                self._source.last_uptimes[host] = Occurrence(counter.number_at(start), line, time, time, time, uptime)
                if len(self._source.hosts) <= 1:
                    break

    def _record_epoch(self, chunk: Chunk) -> None:
        """Keeps the last line in which the kernel gives both its uptime and the epoch."""
        buffer = chunk.buffer
        matches = list(_KERNEL_EPOCH.finditer(buffer, max(chunk.start, chunk.end - _EPOCH_SEARCH_BYTES), chunk.end))
        if not matches:
            return
        last = matches[-1]
        line, time = buffer[buffer.rfind(b"\n", 0, last.start()) + 1 : last.end()], float(last[1])
        layout = self._prefixes.layout(line)
        if layout.uptime and "node" not in layout.origin:
            self._source.stated_epoch = Occurrence(0, line, time, time, time, layout.uptime_of(line))


def _line_head(buffer: bytes, start: int) -> bytes:
    return buffer[start : start + LINE_HEAD_BYTES].partition(b"\n")[0]


def _summer_time_may_end(time: float) -> bool:
    """Summer time ends around a Sunday, in the autumn of either hemisphere."""
    day = datetime.fromtimestamp(time, UTC)
    return day.month in (3, 4, 9, 10, 11) and day.weekday() in (5, 6, 0)
