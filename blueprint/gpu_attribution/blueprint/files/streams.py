"""Byte streams: looked into without being used up, and unpacked by what they hold rather than by their name."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

from gpu_attribution.engine.inputs import Readable

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

HEAD_BYTES = 4096
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)

_MOST_LAYERS = 4
_UNPACKERS: dict[tuple[bytes, ...], Callable[[Any], io.BufferedIOBase]] = {
    (b"\x1f\x8b",): lambda stream: gzip.GzipFile(fileobj=stream),
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): zstd.ZstdFile,
    (b"\xfd7zXZ\0",): lzma.LZMAFile,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.BZ2File,
}


class Stream:
    """Gives all that could be read before an error, and only then raises it, as an OSError."""

    def __init__(self, read: Callable[[int], bytes], on_read: Callable[[int], None] | None = None) -> None:
        self._read = read
        self._on_read = on_read
        self._error: OSError | None = None
        self._unread = b""
        self.head = self._unread = self._fill(HEAD_BYTES)

    def read(self, size: int) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        rest = self._fill(size - len(data))
        if self._error and size and not (data or rest):
            raise self._error
        return data + rest

    def _fill(self, size: int) -> bytes:
        parts = []
        try:
            while size > 0 and not self._error and (part := self._read(size)):
                parts.append(part)
                size -= len(part)
                if self._on_read:
                    self._on_read(len(part))
        except READ_ERRORS as error:
            self._error = OSError(describe(error))
        return b"".join(parts)


def describe(error: BaseException) -> str:
    if isinstance(error, EOFError):
        return "the compressed data is cut short"
    return getattr(error, "strerror", None) or str(error)


def is_packed(head: bytes) -> bool:
    return any(map(head.startswith, _UNPACKERS))


def unpacked(stream: Stream) -> Stream:
    for _ in range(_MOST_LAYERS):
        unpack = next((unpack for magic, unpack in _UNPACKERS.items() if stream.head.startswith(magic)), None)
        if unpack is None:
            break
        stream = Stream(unpack(stream).read1)
    return stream


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def read_all(stream: Readable, limit: int) -> bytes:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise OSError(f"larger than the limit of {limit // 2**20} MiB")
    return data + stream.read(1)  # raises what cut the stream short
