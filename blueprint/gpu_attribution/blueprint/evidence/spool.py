"""Holds collected bytes, so that they can be read more than once without staying in memory."""

import io
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

_MAX_BYTES_IN_MEMORY = 16 * 2**20

# An offset and a length.
Segment = tuple[int, int]


@runtime_checkable
class Rereadable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def again(self) -> "Rereadable":
        """A new stream of the same bytes, from their start."""


class Spool:
    """One nameless temporary file for any number of streams. It lasts as long as any of them does."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        self._size = 0
        weakref.finalize(self, self._file.close)

    def add(self, data: bytes) -> Segment:
        with self._lock:
            self._file.seek(self._size)
            self._file.write(data)
            self._size += len(data)
            return self._size - len(data), len(data)

    def get(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def stream(self, segments: Iterable[Segment]) -> "Spooled":
        return Spooled(self, tuple(segments))


class InMemory(io.BytesIO):
    def again(self) -> "InMemory":
        return InMemory(self.getvalue())


class Spooled:
    """A stream of some segments of a spool."""

    def __init__(self, spool: Spool, segments: tuple[Segment, ...]) -> None:
        self._spool, self._segments = spool, segments
        self._index = self._used = 0

    def read(self, size: int, /) -> bytes:
        parts = []
        while size > 0 and self._index < len(self._segments):
            offset, length = self._segments[self._index]
            taken = min(size, length - self._used)
            parts.append(self._spool.get(offset + self._used, taken))
            size -= taken
            self._used += taken
            if self._used == length:
                self._index, self._used = self._index + 1, 0
        return b"".join(parts)

    def again(self) -> "Spooled":
        return Spooled(self._spool, self._segments)
