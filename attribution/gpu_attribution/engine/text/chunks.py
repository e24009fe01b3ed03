from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from gpu_attribution.engine.text.reading import MAX_LINE_BYTES

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# How far a line's traceback and dated neighbours are looked for.
CONTEXT_BYTES = 64 * 1024


class Chunk(NamedTuple):
    """Whole lines at `buffer[start:end]`, with what surrounds them on either side."""

    buffer: bytes
    start: int
    end: int


def split_into_chunks(blocks: Iterable[bytes]) -> Iterator[Chunk]:
    """Every line is in one chunk, and sees the same context wherever the blocks were cut."""
    buffer, start = b"", 0
    for block in blocks:
        keep = max(0, start - CONTEXT_BYTES)
        # Unlike `+`, `join` copies without the interpreter's lock.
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
    """The bounds of the line that holds a byte. Each redraw of a progress bar is a line."""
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


# Short enough to stay in the processor's cache.
_PIECE_BYTES = 512 * 1024
_WORTH_NUMPY = 2 * 2**20
_WORTH_COPYING = 4096


class LineCounter:
    def __init__(self, buffer: bytes, start: int) -> None:
        # Not known until the chunks before have been counted.
        self.first_line = 1
        self._buffer = buffer
        self._text: NDArray[np.uint8] | None = None
        self._offsets = [start]
        self._ends_before = [0]

    def at(self, offset: int) -> int:
        index = max(1, bisect_right(self._offsets, offset))
        before = self._offsets[index - 1]
        if index < len(self._offsets) and self._offsets[index] - offset < offset - before:
            count = self._ends_before[index] - self._count(offset, self._offsets[index])
        else:
            count = self._ends_before[index - 1] + self._count(before, offset)
        if offset > before:
            self._offsets.insert(index, offset)
            self._ends_before.insert(index, count)
        return self.first_line + count

    def learn(self, offset: int, ends_before: int) -> None:
        self._offsets.append(offset)
        self._ends_before.append(ends_before)

    def count_until(self, end: int) -> None:
        """Count a large chunk in advance, and without the interpreter's lock."""
        start = self._offsets[-1]
        if end - start < _WORTH_NUMPY:
            return
        import numpy as np

        text = self._text = np.frombuffer(self._buffer, np.uint8)
        for low in range(start, end, _PIECE_BYTES):
            piece = text[low : min(end, low + _PIECE_BYTES)]
            self.learn(low + len(piece), self._ends_before[-1] + _line_ends(piece))

    def _count(self, start: int, end: int) -> int:
        if end - start < _WORTH_COPYING:
            return self._buffer.count(b"\n", start, end)
        if self._text is not None:
            return _line_ends(self._text[start:end])
        # `bytes.replace` finds line ends with memchr, at twice the speed of `bytes.count`.
        return end - start - len(self._buffer[start:end].replace(b"\n", b""))


def _line_ends(text: "NDArray[np.uint8]") -> int:
    import numpy as np

    return int(np.count_nonzero(text == 10))
