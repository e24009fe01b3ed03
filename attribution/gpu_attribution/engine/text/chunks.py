"""Cuts a log into chunks, and finds lines and their numbers in a chunk.

A chunk is a few MiB of whole lines. Its buffer also holds CONTEXT_BYTES of the log on either side:

    buffer:  [ context | the chunk's own lines | context ]
                       start                   end

Every line belongs to exactly one chunk, and code that looks for its traceback or its dated neighbours never looks
further than CONTEXT_BYTES. So a log of any size is read in bounded memory, and where it was cut changes no result.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from gpu_attribution.engine.text.reading import MAX_LINE_BYTES

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

CONTEXT_BYTES = 64 * 1024

# NumPy counts newlines in slices of this size, which stay in the processor's cache.
_SLICE_BYTES = 512 * 1024
# Below these sizes, importing NumPy and copying the text each cost more than they save.
_MIN_BYTES_FOR_NUMPY = 2 * 2**20
_MIN_BYTES_FOR_COPY = 4096


class Chunk(NamedTuple):
    buffer: bytes
    start: int
    end: int


def split_into_chunks(blocks: Iterable[bytes]) -> Iterator[Chunk]:
    buffer, start = b"", 0
    for block in blocks:
        keep = max(0, start - CONTEXT_BYTES)
        # Unlike `+`, `join` releases the GIL while it copies.
        buffer, start = b"".join([buffer[keep:], block]), start - keep
        limit = len(buffer) - CONTEXT_BYTES
        if limit > start:
            end = buffer.rfind(b"\n", start, limit) + 1
            if not end and limit - start > MAX_LINE_BYTES:
                end = buffer.rfind(b"\r", start, limit) + 1 or limit
            if end:
                yield Chunk(buffer, start, end)
                start = end
    if start < len(buffer):
        yield Chunk(buffer, start, len(buffer))


def line_at(buffer: bytes, position: int) -> tuple[int, int]:
    """The start and end of the line that holds a byte. Each redraw of a progress bar counts as a line."""
    floor = position - CONTEXT_BYTES if position > CONTEXT_BYTES else 0
    start = buffer.rfind(b"\n", floor, position) + 1 or floor
    start = buffer.rfind(b"\r", start, position) + 1 or start
    return start, line_end(buffer, position)


def line_end(buffer: bytes, position: int) -> int:
    end = buffer.find(b"\n", position, position + CONTEXT_BYTES)
    if end < 0:
        end = min(len(buffer), position + CONTEXT_BYTES)
    redraw = buffer.find(b"\r", position, end)
    return end if redraw < 0 else redraw


class LineCounter:
    """Gives the line number of any offset in a chunk. It counts from the nearest offset that it already knows."""

    def __init__(self, buffer: bytes, start: int) -> None:
        # The scanner sets this once it has counted the earlier chunks.
        self.first_line = 1
        self._buffer = buffer
        self._array: NDArray[np.uint8] | None = None
        self._offsets = [start]
        self._newlines_before = [0]

    def number_at(self, offset: int) -> int:
        index = max(1, bisect_right(self._offsets, offset))
        previous = self._offsets[index - 1]
        if index < len(self._offsets) and self._offsets[index] - offset < offset - previous:
            count = self._newlines_before[index] - self._count(offset, self._offsets[index])
        else:
            count = self._newlines_before[index - 1] + self._count(previous, offset)
        if offset > previous:
            self._offsets.insert(index, offset)
            self._newlines_before.insert(index, count)
        return self.first_line + count

    def record(self, offset: int, newlines_before: int) -> None:
        """Records a count for an offset beyond all the known ones."""
        self._offsets.append(offset)
        self._newlines_before.append(newlines_before)

    def count_ahead(self, end: int) -> None:
        """Counts a large chunk in advance. NumPy releases the GIL, so a prefetching thread can do this."""
        start = self._offsets[-1]
        if end - start < _MIN_BYTES_FOR_NUMPY:
            return
        import numpy as np

        self._array = np.frombuffer(self._buffer, np.uint8)
        for low in range(start, end, _SLICE_BYTES):
            high = min(end, low + _SLICE_BYTES)
            self.record(high, self._newlines_before[-1] + self._count(low, high))

    def _count(self, start: int, end: int) -> int:
        if end - start < _MIN_BYTES_FOR_COPY:
            return self._buffer.count(b"\n", start, end)
        if self._array is not None:
            import numpy as np

            return int(np.count_nonzero(self._array[start:end] == ord("\n")))
        # `bytes.replace` finds newlines with memchr, at twice the speed of `bytes.count`.
        return end - start - len(self._buffer[start:end].replace(b"\n", b""))
