"""Finds where in a log a moment falls, without reading all of it."""

import errno
import io
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from gpu_attribution.blueprint.evidence.files.limits import ReadBudget, UnpackMeter
from gpu_attribution.blueprint.evidence.files.streams import FileStream, decompress, is_compressed

_BLOCK = 64 * 1024
_MAY_BE_DATED = re.compile(rb":\d\d:\d\d")
_HEAD = 400
# Progress bars are full of times that are no dates.
_MOST_TRIED_IN_A_BLOCK = 200
_SLURM_NOTICE = b"CANCELLED AT "

TimeReader = Callable[[bytes], float | None]


class DatedLine(NamedTuple):
    start: int
    end: int
    time: float


class UndatedGap(NamedTuple):
    """The undated lines in which a moment falls."""

    before: DatedLine | None
    after: DatedLine | None


class DatedLog:
    def __init__(self, file: io.FileIO, size: int, reader_in: Callable[[str], TimeReader], zone: str) -> None:
        self._file, self.size, self._reader_in, self._time_of = file, size, reader_in, reader_in(zone)

    def in_zone(self, zone: str) -> "DatedLog":
        return DatedLog(self._file, self.size, self._reader_in, zone)

    @property
    def is_packed(self) -> bool:
        return is_compressed(self.read(0, 16))

    @property
    def has_dates(self) -> bool:
        """Near its start, or near its end if it is not packed."""
        ends = [self.read(0, _BLOCK), self.read(max(0, self.size - _BLOCK), self.size)]
        blocks = [next(self.unpacked_blocks(_BLOCK), (0, b""))[1]] if self.is_packed else ends
        return any(self.first_dated_in(block, 0) for block in blocks)

    def first_and_last_time(self) -> tuple[float | None, float | None]:
        """Of the program's own lines near either end; Slurm's notices are in the node's zone."""

        def time_in(block: bytes, step: int) -> float | None:
            lines = (line for line in block.split(b"\n")[::step] if _MAY_BE_DATED.search(line, 0, _HEAD))
            tried = islice((line[:_HEAD] for line in lines if _SLURM_NOTICE not in line), _MOST_TRIED_IN_A_BLOCK)
            return next(filter(None, map(self._time_of, tried)), None)

        first = time_in(self.read(0, _BLOCK), 1)
        return first, first and max(first, time_in(self.read(max(0, self.size - _BLOCK), self.size), -1) or first)

    def read(self, start: int, end: int) -> bytes:
        size = max(0, min(end, self.size) - start)
        data = os.pread(self._file.fileno(), size, start)
        if len(data) < size:
            self._require_whole()
        return data

    def _require_whole(self) -> None:
        if os.fstat(self._file.fileno()).st_size < self.size:
            raise OSError(errno.ESTALE, "it shrank while it was being read")

    def blocks(self, start: int, end: int, size: int = _BLOCK) -> Iterator[tuple[int, bytes]]:
        """Each with its offset, and cut after a line's end if it holds one."""
        while (start := after_hole(self._file, start, end)) < end and (
            block := self.read(start, min(start + size, end))
        ):
            if start + len(block) < end:
                block = block[: block.rfind(b"\n") + 1] or block
            yield start, block
            start += len(block)
        self._require_whole()

    def unpacked_blocks(self, size: int) -> Iterator[tuple[int, bytes]]:
        """As `blocks`, of all that a packed log holds."""
        self._file.seek(0)
        meter = UnpackMeter(ReadBudget())
        stream = decompress(FileStream(meter.stored(self._file.read)), meter)
        meter.begin(stream.head)
        offset, rest = 0, b""
        while block := rest + stream.read(size):
            end = block.rfind(b"\n") + 1 or len(block)
            yield offset, block[:end]
            offset, rest = offset + end, block[end:]

    def first_dated_in(self, block: bytes, position: int) -> DatedLine | None:
        """With offsets in the block."""
        for first, last in _candidates(block, position):
            if (time := self._time_of(block[first : min(last, first + _HEAD)])) is not None:
                return DatedLine(first, last, time)
        return None

    def gap_at(self, time: float) -> UndatedGap:
        """By halving, so a log that is out of order gives one of the places that fit."""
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
        """Of the lines that begin from `start` until `before`."""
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


def after_hole(file: io.FileIO, offset: int, end: int) -> int:
    """A sparse file's holes cost its owner nothing, and hold nothing to read."""
    try:
        return min(os.lseek(file.fileno(), offset, os.SEEK_DATA), end)
    except OSError as error:
        return end if error.errno == errno.ENXIO else offset


def _candidates(block: bytes, position: int) -> Iterator[tuple[int, int]]:
    def line_at(inside: int) -> tuple[int, int]:
        return block.rfind(b"\n", 0, inside) + 1, block.find(b"\n", inside) + 1 or len(block)

    for _ in range(_MOST_TRIED_IN_A_BLOCK):
        if not (hit := _MAY_BE_DATED.search(block, position)):
            return
        first, position = line_at(hit.start())
        yield first, position
    if (notice := block.find(_SLURM_NOTICE, position)) >= 0:
        yield line_at(notice)
