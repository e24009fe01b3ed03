"""Byte streams: looked into without being used up, and unpacked by what they hold rather than by their name."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.evidence.files.compression import unpacker_for
from gpu_attribution.blueprint.evidence.files.limits import LimitExceeded, UnpackMeter
from gpu_attribution.engine.text.reading import Readable

HEAD_BYTES = 4096
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)

_MOST_LAYERS = 4


class FileStream:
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
            self._error = error if isinstance(error, LimitExceeded) else OSError(describe_error(error))
        return b"".join(parts)


def describe_error(error: BaseException) -> str:
    if isinstance(error, EOFError):
        return "the compressed data is cut short"
    return getattr(error, "strerror", None) or str(error)


def is_compressed(head: bytes) -> bool:
    return unpacker_for(head) is not None


def decompress(stream: FileStream, meter: UnpackMeter) -> FileStream:
    for _ in range(_MOST_LAYERS):
        if not (unpack := unpacker_for(stream.head)):
            return stream
        stream = FileStream(meter.unpacking(unpack(stream)))
    return FileStream(_too_many_layers) if is_compressed(stream.head) else stream


def _too_many_layers(_size: int) -> bytes:
    raise LimitExceeded(f"it is packed more than the limit of {_MOST_LAYERS} times over")


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def read_all(stream: Readable, limit: int) -> bytes:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise OSError(f"larger than the limit of {limit // 2**20} MiB")
    return data + stream.read(1)  # raises what cut the stream short
