"""The compressed formats, each read in bounded memory."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from typing import Any, cast

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.evidence.files.limits import LimitExceeded, Read
from gpu_attribution.engine.text.reading import Readable

# As much as `zstd -d` allows unasked, and as much as `xz` can write. A window takes memory only as it fills.
_WIDEST_ZSTD, _WIDEST_XZ = 128 * 2**20, 1536 * 2**20

_BLOCK = 2**16
_LONGEST_PADDING = 2**20
_XZ_MAGIC = b"\xfd7zXZ\0"


def _too_wide(limit: int) -> LimitExceeded:
    return LimitExceeded(f"unpacking it takes more than the limit of {limit >> 20:,} MiB of memory; unpack it yourself")


class _Unpadded:
    """gzip steps over padding and file names a byte at a time, however long they are."""

    def __init__(self, stream: Readable) -> None:
        self._stream, self._single_bytes = stream, 0

    def read(self, size: int) -> bytes:
        self._single_bytes = self._single_bytes + 1 if size == 1 else 0
        if self._single_bytes > _LONGEST_PADDING:
            raise LimitExceeded(f"it has more than the limit of {_LONGEST_PADDING >> 20} MiB of padding")
        return self._stream.read(size)


class Lzma:
    """LZMAFile would take as much memory as the file asks for."""

    def __init__(self, stream: Readable, start: bytes = b"") -> None:
        self._stream, self._unused, self._ended = stream, start, False
        self._decoder = self._new_decoder()

    def read(self, size: int) -> bytes:
        while True:
            if self._decoder.eof:
                if not self._another_follows():
                    return b""
                self._decoder = self._new_decoder()
            packed, self._unused = self._unused, b""
            if self._decoder.needs_input and not (packed := packed or self._stream.read(_BLOCK)):
                raise EOFError
            try:
                if data := self._decoder.decompress(packed, min(size, _BLOCK)):
                    return data
            except lzma.LZMAError as error:
                if "Memory usage limit" in str(error):
                    raise _too_wide(_WIDEST_XZ) from error
                raise
            except MemoryError as error:
                raise LimitExceeded("unpacking it takes more memory than this process may have") from error

    def _another_follows(self) -> bool:
        """Padding may lie between two streams. Anything else ends the file, as it does for LZMAFile."""
        if self._ended:
            return False
        rest = self._decoder.unused_data.lstrip(b"\0")
        while len(rest) < len(_XZ_MAGIC) and (block := self._stream.read(_BLOCK)):
            rest = (rest + block).lstrip(b"\0")
        self._unused, self._ended = rest, not (rest and _XZ_MAGIC.startswith(rest[: len(_XZ_MAGIC)]))
        return not self._ended

    @staticmethod
    def _new_decoder() -> lzma.LZMADecompressor:
        return lzma.LZMADecompressor(memlimit=_WIDEST_XZ + 2**20)


def _zstd(stream: Readable) -> Read:
    options = {zstd.DecompressionParameter.window_log_max: _WIDEST_ZSTD.bit_length() - 1}
    file = zstd.ZstdFile(cast(Any, stream), options=cast(Any, options))

    def read(size: int) -> bytes:
        try:
            return file.read1(size)
        except zstd.ZstdError as error:
            if "too much memory" in str(error):
                raise _too_wide(_WIDEST_ZSTD) from error
            raise

    return read


_UNPACKERS: dict[tuple[bytes, ...], Callable[[Any], Read]] = {
    (b"\x1f\x8b",): lambda stream: gzip.GzipFile(fileobj=cast(Any, _Unpadded(stream))).read1,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): _zstd,
    (_XZ_MAGIC,): lambda stream: Lzma(stream).read,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): lambda stream: bz2.BZ2File(stream).read1,
}


def unpacker_for(head: bytes) -> Callable[[Readable], Read] | None:
    return next((unpack for magic, unpack in _UNPACKERS.items() if head.startswith(magic)), None)
