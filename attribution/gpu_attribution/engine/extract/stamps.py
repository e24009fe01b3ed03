"""Samples a log's timestamps while it is scanned, for `dating` to work out the log's zone and years from."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from gpu_attribution.engine.model.events import Occurrence, Source, Stamp, Stretch
from gpu_attribution.engine.text.chunks import Chunk, LineCounter
from gpu_attribution.engine.text.clock import DAY, HOUR, written_offset
from gpu_attribution.engine.text.prefix import LINE_HEAD_BYTES, Prefixes

# A longer step between two lines, either way, may hide a year's turn. A shorter one backwards is lines out of order.
JUMP = 35 * DAY
# A shorter step backwards is a late line or a corrected clock, and not the end of summer time.
_SHORTEST_STEP_BACK = 120
_SAMPLES_PER_CHUNK = 12
# Old lines at the top of a log may be few and far between.
_FIRST_SAMPLES = (0, 2**8, 2**10, 2**12, 2**14)
# A log of several hosts is sampled more closely, for each one's uptime.
_SAMPLES_OF_HOSTS = 64
_MOST_READ_PER_CHUNK = 2000
_MOST_UNDATED_LINES = 4
# Beyond this many, the log's lines are in no order, and only jumps are still noted.
_MOST_STRETCHES = 64
_MOST_JUMPS = 256
# Samples this close cannot hide a step back of an hour between them.
_CLOSE = 600
# The kernel prints the epoch when it sets its clock, and in each audit record.
_KERNEL_EPOCH = re.compile(
    rb"\] (?:audit: type=\d+ audit|[\w :.-]{1,40}setting system clock to [^(\n]{1,40})\((\d{10})\b"
)
_TIME_OF_DAY = re.compile(rb"[^:]{0,48}(?<!\d)\d\d:\d\d(?::\d\d(?!\d)|\])")
_EPOCH_SEARCHED_IN = 64 * 1024

# A line's offset in its chunk, and its stamp.
_Sample = tuple[int, Stamp]


def looks_dated(line: bytes) -> bool:
    """Whether a time of day stands near the start of the line."""
    return bool(_TIME_OF_DAY.match(line))


def stamp_of(line: bytes, prefixes: Prefixes, number: int = 0) -> Stamp | None:
    layout = prefixes.layout(line)
    if (time := prefixes.time(line, layout)) is None:
        return None
    parts, host = layout.stamp_parts, layout.origin.get("node")
    return Stamp(
        line=number,
        time=time,
        has_zone="zone" in parts or "epoch" in parts,
        has_year="year" in parts or "epoch" in parts,
        offset=written_offset(line[parts["zone"]]) if "zone" in parts else None,
        host=line[host].decode(errors="replace") if host else None,
    )


def job_log_stretches(lines: Iterable[Occurrence], prefixes: Prefixes) -> list[Stretch]:
    """Ranks flush their output in any order, so each line is a stretch of its own."""
    stamps = (stamp_of(at.raw, prefixes, at.line) for at in sorted(lines, key=lambda at: at.line))
    return [Stretch(stamp, stamp) for stamp in stamps if stamp]


class StampSampler:
    """Cuts a system log into stretches in which time runs on. It reads a few lines of each chunk, and bisects."""

    def __init__(self, source: Source, prefixes: Prefixes, job_end: float | None) -> None:
        self._source = source
        self._prefixes = prefixes
        self._stretches: list[Stretch] = []
        source.stretches = self._stretches
        self._closely_around = job_end if job_end and _clocks_may_go_back(job_end) else None
        self._reads_left = self._steps_back = 0

    def read(self, chunk: Chunk, numbering: LineCounter) -> None:
        buffer, starts = chunk.buffer, self._line_starts(chunk)
        self._reads_left = _MOST_READ_PER_CHUNK
        before: _Sample | None = None
        for start in starts:
            # Stamps with a year and a zone need no order, so the two ends are enough to find a change of offset.
            if before and (start <= before[0] or (before[1].has_zone and before[1].has_year and start != starts[-1])):
                continue
            if sample := self._first_from(buffer, start, chunk.end):
                for place, stamp in [*(self._between(buffer, before, sample) if before else ()), sample]:
                    self._add(stamp, numbering, place)
                before = sample
        self._note_uptimes(buffer, starts, numbering)
        if not self._stretches:
            self._note_epoch(chunk)

    def _line_starts(self, chunk: Chunk) -> list[int]:
        count = _SAMPLES_OF_HOSTS if len(self._source.hosts) > 1 else _SAMPLES_PER_CHUNK
        places = [*range(chunk.start, chunk.end, (chunk.end - chunk.start) // count + 1), chunk.end - 1]
        places += [chunk.start + offset for offset in _FIRST_SAMPLES if not self._stretches]
        starts = {chunk.buffer.rfind(b"\n", chunk.start, place) + 1 for place in places if place < chunk.end}
        return sorted({max(chunk.start, start) for start in starts})

    def _first_from(self, buffer: bytes, start: int, stop: int) -> _Sample | None:
        for _ in range(_MOST_UNDATED_LINES):
            if start >= stop:
                break
            self._reads_left -= 1
            line = buffer[start : start + LINE_HEAD_BYTES].partition(b"\n")[0]
            if stamp := stamp_of(line, self._prefixes):
                return start, stamp
            self._source.has_unread_dates |= looks_dated(line)
            start = buffer.find(b"\n", start, stop) + 1 or stop
        return None

    def _between(self, buffer: bytes, low: _Sample, high: _Sample, *, halved: bool = False) -> Sequence[_Sample]:
        """Enough further samples to put each break between neighbouring lines."""
        suspect = self._may_hide_a_break(low[1], high[1])
        # Two samples that seem close may have the whole repeated hour between them. Halving once more shows that.
        if self._reads_left <= 0 or not (suspect or (not halved and self._is_near_the_change(low[1], high[1]))):
            return ()
        start = buffer.rfind(b"\n", low[0], (low[0] + high[0]) // 2) + 1 or buffer.find(b"\n", low[0]) + 1
        if not (start and (middle := self._first_from(buffer, start, high[0]))):
            return ()
        above, below = (self._between(buffer, *half, halved=not suspect) for half in ((low, middle), (middle, high)))
        return [*above, middle, *below]

    def _breaks(self, before: Stamp, after: Stamp) -> bool:
        step, count = after.time - before.time, len(self._stretches)
        if abs(step) > JUMP and not (before.has_year and after.has_year):
            return count < _MOST_STRETCHES + _MOST_JUMPS
        goes_back = not after.has_zone and -HOUR <= step < -_SHORTEST_STEP_BACK
        return count < _MOST_STRETCHES and (goes_back or before.offset != after.offset)

    def _may_hide_a_break(self, before: Stamp, after: Stamp) -> bool:
        if self._breaks(before, after):
            return True
        step = after.time - before.time
        # A step back of any size may be one forward by nearly a year.
        if not after.has_year and step < -HOUR and len(self._stretches) < _MOST_STRETCHES:
            self._steps_back += 1
            return self._steps_back <= _MOST_READ_PER_CHUNK
        return step > _CLOSE and self._is_near_the_change(before, after)

    def _is_near_the_change(self, before: Stamp, after: Stamp) -> bool:
        end = self._closely_around
        return end is not None and not after.has_zone and before.time - DAY < end < after.time + DAY

    def _add(self, stamp: Stamp, numbering: LineCounter, place: int) -> None:
        if not self._stretches or self._breaks(self._stretches[-1].last, stamp):
            stamp = stamp._replace(line=numbering.at(place))
            self._stretches.append(Stretch(stamp, stamp))
        else:
            self._stretches[-1] = Stretch(self._stretches[-1].first, stamp)

    def _note_uptimes(self, buffer: bytes, starts: list[int], numbering: LineCounter) -> None:
        seen: set[str | None] = set()
        for start in reversed(starts):
            line = buffer[start : start + LINE_HEAD_BYTES].partition(b"\n")[0]
            layout = self._prefixes.layout(line)
            host = line[span].decode(errors="replace") if (span := layout.origin.get("node")) else None
            if host not in seen and (uptime := layout.uptime_of(line)) is not None:
                seen.add(host)
                time = self._prefixes.time(line, layout)
                self._source.last_uptimes[host] = Occurrence(numbering.at(start), line, time, time, time, uptime)
                if len(self._source.hosts) <= 1:
                    break

    def _note_epoch(self, chunk: Chunk) -> None:
        buffer, floor = chunk.buffer, max(chunk.start, chunk.end - _EPOCH_SEARCHED_IN)
        for match in list(_KERNEL_EPOCH.finditer(buffer, floor, chunk.end))[-1:]:
            line = buffer[buffer.rfind(b"\n", 0, match.start()) + 1 : match.end()]
            layout = self._prefixes.layout(line)
            if layout.uptime and "node" not in layout.origin:
                time = float(match[1])
                self._source.stated_epoch = Occurrence(0, line, time, time, time, layout.uptime_of(line))


def _clocks_may_go_back(time: float) -> bool:
    """Summer time ends around a Sunday, in the autumn of either hemisphere."""
    day = datetime.fromtimestamp(time, UTC)
    return day.month in (3, 4, 9, 10, 11) and day.weekday() in (5, 6, 0)
