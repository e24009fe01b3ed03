"""Reads a file's bytes, and decompresses them in bounded memory. The format is recognised by content, not by name."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from typing import Any, cast

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.evidence.files.limits import LimitExceeded, Read, UnpackMeter
from gpu_attribution.engine.text.reading import PeekableStream, Readable

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
BLOCK_BYTES = 2**16

_MAX_LAYERS = 4
# The first is what `zstd -d` allows by default, and the second the most that `xz` can write.
# A window takes memory only as it fills.
_MAX_ZSTD_WINDOW_BYTES = 128 * 2**20
_MAX_XZ_WINDOW_BYTES = 1536 * 2**20
_MAX_XZ_MEMORY_BYTES = _MAX_XZ_WINDOW_BYTES + 2**20
_MAX_GZIP_PADDING_BYTES = 2**20
_XZ_MAGIC = b"\xfd7zXZ\0"


class FileStream(PeekableStream):
    """Raises every decompressor's error as an OSError. `on_read` is given the size of each read."""

    def __init__(self, read: Read, on_read: Callable[[int], None] | None = None) -> None:
        def checked_read(size: int) -> bytes:
            try:
                data = read(size)
            except LimitExceeded:
                raise
            except READ_ERRORS as error:
                raise OSError(describe_error(error)) from error
            if on_read and data:
                on_read(len(data))
            return data

        super().__init__(checked_read)


def describe_error(error: BaseException) -> str:
    if isinstance(error, EOFError):
        return "the compressed data is cut short"
    return getattr(error, "strerror", None) or str(error)


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def is_compressed(head: bytes) -> bool:
    return _find_decompressor(head) is not None


def decompress(stream: FileStream, meter: UnpackMeter) -> FileStream:
    """Removes every layer of compression. Returns `stream` itself if it has none."""
    for _ in range(_MAX_LAYERS):
        decompressor = _find_decompressor(stream.head)
        if not decompressor:
            break
        stream = FileStream(meter.unpacked(decompressor(stream)))
    else:
        stream = FileStream(_refuse_more_layers) if is_compressed(stream.head) else stream
    meter.start_file(stream.head)
    return stream


def _refuse_more_layers(_size: int) -> bytes:
    raise LimitExceeded(f"it is packed more than the limit of {_MAX_LAYERS} times over")


def _memory_limit_error(limit: int) -> LimitExceeded:
    return LimitExceeded(f"unpacking it takes more than the limit of {limit >> 20:,} MiB of memory; unpack it yourself")


class _GzipPaddingLimit:
    """gzip skips padding and file names one byte at a time, however long they are. This stops it."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self._single_byte_reads = 0

    def read(self, size: int) -> bytes:
        self._single_byte_reads = self._single_byte_reads + 1 if size == 1 else 0
        if self._single_byte_reads > _MAX_GZIP_PADDING_BYTES:
            raise LimitExceeded(f"it has more than the limit of {_MAX_GZIP_PADDING_BYTES >> 20} MiB of padding")
        return self._stream.read(size)


class _XzReader:
    """Used in place of LZMAFile, which has no memory limit and takes as much as a file asks for."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self._unused = b""
        self._ended = False
        self._decoder = lzma.LZMADecompressor(memlimit=_MAX_XZ_MEMORY_BYTES)

    def read(self, size: int) -> bytes:
        while True:
            if self._decoder.eof:
                if not self._find_next_stream():
                    return b""
                self._decoder = lzma.LZMADecompressor(memlimit=_MAX_XZ_MEMORY_BYTES)
            compressed, self._unused = self._unused, b""
            if self._decoder.needs_input and not compressed:
                compressed = self._stream.read(BLOCK_BYTES)
                if not compressed:
                    raise EOFError
            try:
                if data := self._decoder.decompress(compressed, min(size, BLOCK_BYTES)):
                    return data
            except lzma.LZMAError as error:
                if "Memory usage limit" in str(error):
                    raise _memory_limit_error(_MAX_XZ_WINDOW_BYTES) from error
                raise
            except MemoryError as error:
                raise LimitExceeded("unpacking it takes more memory than this process may have") from error

    def _find_next_stream(self) -> bool:
        """Padding may lie between two streams. Anything else ends the file, as it does for LZMAFile."""
        if self._ended:
            return False
        rest = self._decoder.unused_data.lstrip(b"\0")
        while len(rest) < len(_XZ_MAGIC) and (block := self._stream.read(BLOCK_BYTES)):
            rest = (rest + block).lstrip(b"\0")
        self._unused = rest
        self._ended = not (rest and _XZ_MAGIC.startswith(rest[: len(_XZ_MAGIC)]))
        return not self._ended


def _open_zstd(stream: Readable) -> Read:
    options = {zstd.DecompressionParameter.window_log_max: _MAX_ZSTD_WINDOW_BYTES.bit_length() - 1}
    file = zstd.ZstdFile(cast(Any, stream), options=cast(Any, options))

    def read(size: int) -> bytes:
        try:
            return file.read1(size)
        except zstd.ZstdError as error:
            if "too much memory" in str(error):
                raise _memory_limit_error(_MAX_ZSTD_WINDOW_BYTES) from error
            raise

    return read


# By the bytes that a file of each format begins with.
_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[[Any], Read]] = {
    (b"\x1f\x8b",): lambda stream: gzip.GzipFile(fileobj=cast(Any, _GzipPaddingLimit(stream))).read1,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): _open_zstd,
    (_XZ_MAGIC,): lambda stream: _XzReader(stream).read,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): lambda stream: bz2.BZ2File(stream).read1,
}


def _find_decompressor(head: bytes) -> Callable[[Readable], Read] | None:
    return next((decompressor for magic, decompressor in _DECOMPRESSORS.items() if head.startswith(magic)), None)
