"""The members of tar and zip archives, as streams. A member's name is only ever a label: nothing is written."""

import bz2
import copy
import io
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from gpu_attribution.blueprint.evidence.files.compression import Lzma
from gpu_attribution.blueprint.evidence.files.limits import LimitExceeded, Read, UnpackMeter
from gpu_attribution.blueprint.evidence.files.streams import READ_ERRORS, FileStream, describe_error
from gpu_attribution.engine.text.wording import shorten

_BLOCK = 2**16
_LONGEST_HEADER, _LONGEST_PADDING = 2**18, 2**24
# What the libraries raise, besides errors of their own, for headers that make no sense.
_NONSENSE = (ValueError, IndexError, OverflowError, RuntimeError)


class Member(NamedTuple):
    path: str
    read: Read | None
    # Why there is nothing to read.
    problem: str | None = None


class _BoundedHeaders:
    """tarfile holds a header in memory, however long it claims to be."""

    def __init__(self, stream: FileStream) -> None:
        self._stream, self._position = stream, 0
        self.expect_header_at(0)

    def expect_header_at(self, offset: int) -> None:
        self._header_at, self._header_bytes = offset, 0

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        if self._position >= self._header_at:
            self._header_bytes += len(data) - data.count(0)
            if self._header_bytes > _LONGEST_HEADER:
                raise LimitExceeded(f"more than the limit of {_LONGEST_HEADER >> 10} KiB lies between two of its files")
            if self._position - self._header_at > _LONGEST_PADDING:
                raise LimitExceeded(f"it has more than the limit of {_LONGEST_PADDING >> 20} MiB of padding")
        self._position += len(data)
        return data


def tar_members(stream: FileStream, meter: UnpackMeter) -> Iterator[Member]:
    bounded = _BoundedHeaders(stream)
    try:
        with tarfile.open(fileobj=cast(Any, bounded), mode="r|", bufsize=_BLOCK, ignore_zeros=True) as archive:
            while member := archive.next():
                cast(Any, archive).members.clear()
                meter.allowance.count_file()
                if member.size < 0 or archive.offset < member.offset_data:
                    raise tarfile.ReadError("a file's size is negative")
                bounded.expect_header_at(archive.offset)
                if member.isfile() and (content := archive.extractfile(member)):
                    read = cast(Any, content).read1
                    yield Member(member.name, meter.unpacking(read) if member.issparse() else read)
                elif not member.isdir():
                    link = shorten(member.linkname, 300)
                    what = f"a link to {link}, whose content" if link else "a special file, which"
                    yield Member(member.name, None, f"{what} the archive does not hold under this name")
                _skip_content(archive)
        while stream.read(_BLOCK):  # a checksum, or the lack of one, comes last
            pass
    except _NONSENSE as error:
        raise tarfile.ReadError(f"a header makes no sense: {error}") from error


def _skip_content(archive: tarfile.TarFile) -> None:
    """tarfile would go on skipping past the end of the stream, for as long as the header's size says."""
    file = cast(Any, archive.fileobj)
    while (left := archive.offset - file.tell()) > _BLOCK:
        if not file.read(min(left - 1, _BLOCK)):
            raise tarfile.ReadError("unexpected end of data")


class _MeteredFile(io.FileIO):
    """A zip's members may overlap, but its bytes count once."""

    def __init__(self, path: Path, meter: UnpackMeter) -> None:
        super().__init__(path)
        self._meter, self._uncounted = meter, path.stat().st_size

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._meter.earn(counted := min(len(data), self._uncounted))
        self._uncounted -= counted
        return data


def zip_members(path: Path, meter: UnpackMeter) -> Iterator[Member]:
    try:
        with _MeteredFile(path, meter) as file, zipfile.ZipFile(file) as archive:
            for member in (member for member in archive.infolist() if not member.filename.endswith("/")):
                meter.allowance.count_file()
                try:
                    read = _zip_content(archive, member)
                except (*_NONSENSE, *READ_ERRORS) as error:  # encrypted, or packed in an unknown way
                    yield Member(member.filename, None, describe_error(error))
                else:
                    yield Member(member.filename, meter.unpacking(read))
    except _NONSENSE as error:
        raise zipfile.BadZipFile(f"a header makes no sense: {error}") from error


def _zip_content(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Read:
    """Of bzip2 and LZMA, zipfile unpacks all that it has read at once, and 4 kB of those may hold gigabytes."""
    if member.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA) or member.flag_bits & 1:
        return archive.open(member).read
    stored = copy.copy(member)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, member.compress_size
    del stored.CRC  # which is that of the unpacked bytes
    packed = archive.open(stored)
    if member.compress_type == zipfile.ZIP_BZIP2:
        return bz2.BZ2File(packed).read1
    # After a version and a length come the properties, with which a .lzma file begins.
    properties, has_end_mark = packed.read(9)[4:], member.flag_bits & 2
    return Lzma(packed, properties + (b"\xff" * 8 if has_end_mark else member.file_size.to_bytes(8, "little"))).read
