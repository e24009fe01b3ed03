"""A log file that can be searched by time, without reading all of it."""

import errno
import io
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from gpu_attribution.blueprint.evidence.files.limits import ReadBudget, UnpackMeter
from gpu_attribution.blueprint.evidence.files.streams import FileStream, decompress, is_compressed

_BLOCK_BYTES = 64 * 1024
_MAY_BE_DATED = re.compile(rb":\d\d:\d\d")
_LINE_HEAD_BYTES = 400
# The tries are limited, because progress bars are full of times that are not dates.
_MAX_TRIES_PER_BLOCK = 200
_SLURM_NOTICE = b"CANCELLED AT "

TimeReader = Callable[[bytes], float | None]


class DatedLine(NamedTuple):
    start: int
    end: int
    time: float


class UndatedGap(NamedTuple):
    """The dated lines on either side of a moment. Only undated lines lie between them."""

    before: DatedLine | None
    after: DatedLine | None

    def contains(self, time: float) -> bool:
        return (self.before is None or self.before.time < time) and (self.after is None or time <= self.after.time)


class DatedLog:
    def __init__(self, file: io.FileIO, size: int, reader_for_zone: Callable[[str], TimeReader], zone: str) -> None:
        self._file, self.size, self._reader_for_zone, self._time_of = file, size, reader_for_zone, reader_for_zone(zone)

    def in_zone(self, zone: str) -> "DatedLog":
        return DatedLog(self._file, self.size, self._reader_for_zone, zone)

    @property
    def is_compressed(self) -> bool:
        return is_compressed(self.read(0, 16))

    @property
    def has_dates(self) -> bool:
        """Whether a line is dated near the start, or near the end of a log that is not compressed."""
        ends = [self.read(0, _BLOCK_BYTES), self.read(max(0, self.size - _BLOCK_BYTES), self.size)]
        blocks = [next(self.decompressed_blocks(_BLOCK_BYTES), (0, b""))[1]] if self.is_compressed else ends
        return any(self.first_dated_in(block, 0) for block in blocks)

    def first_and_last_time(self) -> tuple[float | None, float | None]:
        """The first and last time on the program's own lines. Slurm's notices are skipped: they use the node's zone."""

        def time_in(block: bytes, step: int) -> float | None:
            lines = (line for line in block.split(b"\n")[::step] if _MAY_BE_DATED.search(line, 0, _LINE_HEAD_BYTES))
            heads = (line[:_LINE_HEAD_BYTES] for line in lines if _SLURM_NOTICE not in line)
            return next(filter(None, map(self._time_of, islice(heads, _MAX_TRIES_PER_BLOCK))), None)

        first = time_in(self.read(0, _BLOCK_BYTES), 1)
        return first, first and max(first, time_in(self.read(max(0, self.size - _BLOCK_BYTES), self.size), -1) or first)

    def read(self, start: int, end: int) -> bytes:
        size = max(0, min(end, self.size) - start)
        data = os.pread(self._file.fileno(), size, start)
        if len(data) < size:
            self._check_not_truncated()
        return data

    def _check_not_truncated(self) -> None:
        if os.fstat(self._file.fileno()).st_size < self.size:
            raise OSError(errno.ESTALE, "it shrank while it was being read")

    def blocks(self, start: int, end: int, size: int = _BLOCK_BYTES) -> Iterator[tuple[int, bytes]]:
        """Yields each block with its offset. A block ends after a line break, if it holds one."""
        while (start := skip_hole(self._file, start, end)) < end:
            block = self.read(start, min(start + size, end))
            if not block:
                break
            if start + len(block) < end:
                block = block[: block.rfind(b"\n") + 1] or block
            yield start, block
            start += len(block)
        self._check_not_truncated()

    def decompressed_blocks(self, size: int) -> Iterator[tuple[int, bytes]]:
        """Like `blocks`, for the whole content of a compressed log."""
        self._file.seek(0)
        meter = UnpackMeter(ReadBudget())
        stream = decompress(FileStream(meter.stored(self._file.read)), meter)
        offset, rest = 0, b""
        while block := rest + stream.read(size):
            end = block.rfind(b"\n") + 1 or len(block)
            yield offset, block[:end]
            offset, rest = offset + end, block[end:]

    def first_dated_in(self, block: bytes, position: int) -> DatedLine | None:
        """The first dated line from `position` on, with offsets that are relative to the block."""
        for first, last in _lines_with_times(block, position):
            if (time := self._time_of(block[first : min(last, first + _LINE_HEAD_BYTES)])) is not None:
                return DatedLine(first, last, time)
        return None

    def gap_at(self, time: float) -> UndatedGap:
        """Finds a moment by bisection. In a log that is out of order, it finds one of the places that fit."""
        before = after = None
        low, high = 0, self.size
        while low < high:
            middle = (low + high) // 2
            line = self._first_dated(middle, high)
            if line and line.time < time:
                before, low = line, line.end
            else:
                after, high = line or after, middle
        return UndatedGap(before, after)

    def lines_before(self, offset: int) -> int:
        return sum(block.count(b"\n") for _, block in self.blocks(0, offset, 2**22))

    def _first_dated(self, start: int, before: int) -> DatedLine | None:
        """The first dated line that begins at or after `start`, and before `before`."""
        begins_a_line = start == 0 or self.read(start - 1, start) == b"\n"
        for offset, block in self.blocks(start, self.size):
            if offset >= before:
                break
            position = 0 if begins_a_line else block.find(b"\n") + 1 or len(block)
            if line := self.first_dated_in(block, position):
                found = DatedLine(offset + line.start, offset + line.end, line.time)
                return found if found.start < before else None
            begins_a_line = block.endswith(b"\n")
        return None


def skip_hole(file: io.FileIO, offset: int, end: int) -> int:
    """The next offset that holds data. A sparse file can have huge holes, which cost its owner nothing."""
    try:
        return min(os.lseek(file.fileno(), offset, os.SEEK_DATA), end)
    except OSError as error:
        return end if error.errno == errno.ENXIO else offset


def _lines_with_times(block: bytes, position: int) -> Iterator[tuple[int, int]]:
    def line_at(inside: int) -> tuple[int, int]:
        return block.rfind(b"\n", 0, inside) + 1, block.find(b"\n", inside) + 1 or len(block)

    for _ in range(_MAX_TRIES_PER_BLOCK):
        if not (hit := _MAY_BE_DATED.search(block, position)):
            return
        first, position = line_at(hit.start())
        yield first, position
    if (notice := block.find(_SLURM_NOTICE, position)) >= 0:
        yield line_at(notice)
