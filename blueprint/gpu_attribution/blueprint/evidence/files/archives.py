"""Reads the members of tar and zip archives as streams. Nothing is written, so a member's path is only a label."""

import io
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from gpu_attribution.blueprint.evidence.files.limits import LimitExceeded, Read, UnpackMeter
from gpu_attribution.blueprint.evidence.files.streams import BLOCK_BYTES, READ_ERRORS, FileStream, describe_error
from gpu_attribution.engine.text.wording import shorten

_MAX_HEADER_BYTES = 2**18
_MAX_PADDING_BYTES = 2**24
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile)
# The libraries also raise these for a malformed header.
_HEADER_ERRORS = (ValueError, IndexError, OverflowError, RuntimeError)
# zipfile unpacks these methods without a limit on the output, and 4 kB of either may hold gigabytes.
_REFUSED_ZIP_METHODS = {zipfile.ZIP_BZIP2: "bzip2", zipfile.ZIP_LZMA: "LZMA"}


class Member(NamedTuple):
    path: str
    # None if it cannot be read; `problem` then says why.
    read: Read | None
    problem: str | None = None


def tar_members(stream: FileStream, meter: UnpackMeter) -> Iterator[Member]:
    """Each member must be read before the next is asked for. Raises OSError if the archive is damaged."""
    file = _TarInput(stream)
    with _as_os_errors(), tarfile.TarFile(fileobj=cast(Any, file), ignore_zeros=True) as archive:
        while member := archive.next():
            # tarfile keeps every header in memory. Its option against that, `stream`, needs Python 3.13.
            cast(Any, archive).members.clear()
            meter.budget.count_file()
            if member.size < 0:
                raise OSError("a file's size is negative")
            file.in_content = True
            if member.isfile():
                read = _as_os_errors()(cast(Any, archive.extractfile(member)).read1)
                yield Member(member.name, meter.unpacked(read) if member.issparse() else read)
            elif not member.isdir():
                link = shorten(member.linkname, 300)
                what = f"a link to {link}, whose content" if link else "a special file, which"
                yield Member(member.name, None, f"{what} the archive does not hold under this name")
            file.expect_header()
    # A compressed archive ends with a checksum, which is checked only when it is read.
    while stream.read(BLOCK_BYTES):
        pass


def zip_members(path: Path, meter: UnpackMeter) -> Iterator[Member]:
    """Raises OSError if the archive is damaged."""
    with _as_os_errors(), _MeteredFile(path, meter) as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.filename.endswith("/"):
                meter.budget.count_file()
                yield _open_zip_member(archive, member, meter)


def _open_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, meter: UnpackMeter) -> Member:
    if method := _REFUSED_ZIP_METHODS.get(member.compress_type):
        return Member(member.filename, None, f"{method} inside a zip is not read; unpack the archive yourself")
    try:
        return Member(member.filename, meter.unpacked(_as_os_errors()(archive.open(member).read)))
    except (*_ARCHIVE_ERRORS, *_HEADER_ERRORS, *READ_ERRORS) as error:  # such as encryption, or an unknown method
        return Member(member.filename, None, describe_error(error))


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """A context manager, or a decorator for a member's `read`."""
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        raise OSError(str(error)) from error
    except _HEADER_ERRORS as error:
        raise OSError(f"a header is malformed: {error}") from error


class _TarInput:
    """A stream as a file for tarfile. It seeks only forward, and limits what lies between two members.

    Without the limits, tarfile would hold a header in memory however long that claims to be.
    """

    def __init__(self, stream: FileStream) -> None:
        self._stream = stream
        self._buffer = io.BytesIO()
        self._position = 0
        self.expect_header()

    def expect_header(self) -> None:
        self.in_content = False
        self._header_bytes = self._header_and_padding_bytes = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise OSError("a file's size is negative")
        while self._position < position and self._take(min(position - self._position, BLOCK_BYTES)):
            pass

    def read(self, size: int) -> bytes:
        if size < 0:
            raise OSError("a file's size is negative")
        if self.in_content:
            return self._take(size)
        data = self._take(min(size, _MAX_PADDING_BYTES + 1))
        self._header_bytes += len(data) - data.count(0)
        self._header_and_padding_bytes += len(data)
        if self._header_bytes > _MAX_HEADER_BYTES:
            raise LimitExceeded(f"more than the limit of {_MAX_HEADER_BYTES >> 10} KiB lies between two of its files")
        if self._header_and_padding_bytes > _MAX_PADDING_BYTES:
            raise LimitExceeded(f"it has more than the limit of {_MAX_PADDING_BYTES >> 20} MiB of padding")
        return data

    def _take(self, size: int) -> bytes:
        """Reads ahead, because tarfile's many small reads would each be a call of the decompressor."""
        data = self._buffer.read(size)
        if missing := size - len(data):
            self._buffer = io.BytesIO(self._stream.read(max(missing, BLOCK_BYTES)))
            data += self._buffer.read(missing)
        self._position += len(data)
        return data


class _MeteredFile(io.FileIO):
    """Earns credit for each byte of a zip only once, because its members may overlap."""

    def __init__(self, path: Path, meter: UnpackMeter) -> None:
        super().__init__(path)
        self._meter = meter
        self._uncounted_bytes = path.stat().st_size

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        counted = min(len(data), self._uncounted_bytes)
        self._meter.add_credit(counted)
        self._uncounted_bytes -= counted
        return data
