"""Finds where in a log a moment falls, without reading all of it."""

import io
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_BLOCK = 64 * 1024
_MAY_BE_DATED = re.compile(rb":\d\d:\d\d")
_HEAD = 400
# Progress bars are full of times that are no dates.
_MOST_TRIED_IN_A_BLOCK = 200
_SLURM_NOTICE = b"CANCELLED AT "

TimeReader = Callable[[bytes], float | None]


class Dated(NamedTuple):
    start: int
    end: int
    time: float


class Gap(NamedTuple):
    """The undated lines in which a moment falls."""

    before: Dated | None
    after: Dated | None


class DatedLog:
    def __init__(self, file: io.FileIO, size: int, time_of: TimeReader) -> None:
        self._file, self.size, self._time_of = file, size, time_of

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), max(0, min(end, self.size) - start), start)

    def blocks(self, start: int, end: int, size: int = _BLOCK) -> Iterator[tuple[int, bytes]]:
        """Each with its offset, and cut after a line's end if it holds one."""
        while start < end and (block := self.read(start, min(start + size, end))):
            if start + len(block) < end:
                block = block[: block.rfind(b"\n") + 1] or block
            yield start, block
            start += len(block)

    def gap_at(self, time: float) -> Gap:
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
        return Gap(before, after)

    def lines_before(self, offset: int) -> int:
        return sum(block.count(b"\n") for _, block in self.blocks(0, offset, 2**22))

    def _first_dated(self, start: int, before: int) -> Dated | None:
        """Of the lines that begin from `start` until `before`."""
        begins_a_line = start == 0 or self.read(start - 1, start) == b"\n"
        for offset, block in self.blocks(start, self.size):
            if offset >= before:
                break
            position = 0 if begins_a_line else block.find(b"\n") + 1 or len(block)
            for first, last in _candidates(block, position):
                if offset + first >= before:
                    return None
                if (time := self._time_of(block[first : min(last, first + _HEAD)])) is not None:
                    return Dated(offset + first, offset + last, time)
            begins_a_line = block.endswith(b"\n")
        return None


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
