"""Goes through paths and yields every file in them, unpacked. Nothing is extracted to disk."""

import os
import shutil
import stat
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol, cast

from gpu_attribution.blueprint.files.streams import READ_ERRORS, Stream, describe, is_tar, unpacked
from gpu_attribution.blueprint.manifest import Header
from gpu_attribution.engine.errors import InputError, WrongCall

STDIN = "-"

_DEEPEST_ARCHIVE = 4
_TOOL_FOLDERS = {".git", ".hg", "__pycache__", "node_modules", "site-packages", "__MACOSX"}


@dataclass(frozen=True)
class Entry:
    """A file, with either its content or the reason that it has none to give."""

    name: str
    # How many parts of the name lie inside what the user pointed at; 0 for a file that they named.
    depth: int
    stream: Stream | None = None
    error: str | None = None
    skipped: str | None = None
    header: Header | None = None


class Walkable(Protocol):
    def walk(self, on_read: Callable[[int], None] | None = None) -> Iterator[Entry]: ...


class Paths:
    """Can be walked twice: once to learn what is there, and once to read it."""

    def __init__(self, paths: Sequence[str], resources: ExitStack) -> None:
        self._paths = sorted(set(paths))
        self._resources = resources
        self._pipes: dict[str, Stream | IO[bytes]] = {}
        self.bytes_on_disk = 0
        for path in self._paths:
            if path != STDIN and not os.path.lexists(path):
                raise WrongCall(f"{path}: no such file or folder")

    def walk(self, on_read: Callable[[int], None] | None = None) -> Iterator[Entry]:
        seen: set[tuple[int, int]] = set()
        self.bytes_on_disk = 0
        alone = len(self._paths) == 1
        for path in self._paths:
            if path == STDIN and sys.stdin is None:
                raise InputError("standard input is closed")
            if path == STDIN:
                yield from self._pipe("stdin", sys.stdin.buffer.read, on_read)
            else:
                yield from self._visit(Path(path), Path(path).as_posix(), 0, alone, seen, on_read)

    def _visit(
        self,
        path: Path,
        name: str,
        depth: int,
        alone: bool,
        seen: set[tuple[int, int]],
        on_read: Callable[[int], None] | None,
    ) -> Iterator[Entry]:
        try:
            status = path.stat()
            if (status.st_dev, status.st_ino) in seen:  # by a link, or named twice
                return
            seen.add((status.st_dev, status.st_ino))
            if stat.S_ISDIR(status.st_mode):
                if depth and (path.name in _TOOL_FOLDERS or (path / "pyvenv.cfg").exists()):
                    yield Entry(name, depth, skipped="a folder of code")
                    return
                for child in sorted(path.iterdir(), key=lambda child: (child.is_symlink(), child.name)):
                    child_name = child.name if alone else str(PurePosixPath(name, child.name))
                    yield from self._visit(child, child_name, depth + 1, False, seen, on_read)
            elif stat.S_ISREG(status.st_mode):
                self.bytes_on_disk += status.st_size
                with path.open("rb", buffering=0) as file:
                    if path.suffix == ".zip" and zipfile.is_zipfile(path):
                        yield from _zip_members(file, "" if alone else name, depth)
                    else:
                        yield from _open(name, depth, Stream(file.read, on_read), alone)
            elif depth == 0 and stat.S_ISFIFO(status.st_mode):
                yield from self._pipe(name, None if name in self._pipes else self._open_pipe(path), on_read)
            else:
                yield Entry(name, depth, error="not a regular file")
        except READ_ERRORS as error:
            yield Entry(name, depth, error=describe(error))

    def _open_pipe(self, path: Path) -> Callable[[int], bytes]:
        return self._resources.enter_context(path.open("rb")).read

    def _pipe(
        self, name: str, read: Callable[[int], bytes] | None, on_read: Callable[[int], None] | None
    ) -> Iterator[Entry]:
        """A pipe is read once. Only an archive in it has to be read twice, and is kept in a nameless temporary file."""
        if name not in self._pipes and read:
            stream = self._pipes[name] = unpacked(Stream(read))
            if is_tar(stream.head):
                copy = self._pipes[name] = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                try:
                    shutil.copyfileobj(cast(IO[bytes], stream), copy)
                except OSError as error:
                    raise InputError(f"{name}: cannot read the archive: {describe(error)}") from error
        pipe = self._pipes[name]
        if isinstance(pipe, Stream):
            yield Entry(name, 0, Stream(pipe.read, on_read) if on_read else pipe)
        else:
            pipe.seek(0)
            yield from _open(name, 0, Stream(pipe.read, on_read), len(self._paths) == 1)


def _open(name: str, depth: int, packed: Stream, alone: bool = False, nesting: int = 0) -> Iterator[Entry]:
    stream = unpacked(packed)
    if not is_tar(stream.head):
        yield Entry(name, depth, stream)
        return
    if nesting == _DEEPEST_ARCHIVE:
        yield Entry(name, depth, error=f"archives are nested more than {_DEEPEST_ARCHIVE} deep")
        return
    try:
        with tarfile.open(fileobj=cast(Any, stream), mode="r|", bufsize=2**16, ignore_zeros=True) as archive:
            for member in archive:
                if member.isfile() and (content := archive.extractfile(member)):
                    read = cast(Any, content).read1
                    yield from _member("" if alone else name, member.name, depth, Stream(read), nesting + 1)
                elif not member.isdir():
                    problem = (
                        f"a link to {member.linkname}, whose content" if member.linkname else "a special file, which"
                    )
                    path = str(PurePosixPath("" if alone else name, member.name))
                    yield Entry(path, depth + 1, error=f"{problem} the archive does not hold under this name")
        while stream.read(2**16):  # a checksum, or the lack of one, comes last
            pass
    except READ_ERRORS as error:
        yield Entry(name, depth, error=f"the archive is damaged: {describe(error)}")


def _zip_members(file: IO[bytes], name: str, depth: int) -> Iterator[Entry]:
    with zipfile.ZipFile(file) as archive:
        for member in (member for member in archive.infolist() if not member.is_dir()):
            try:
                content = archive.open(member)
            except (RuntimeError, zipfile.BadZipFile) as error:  # encrypted, or packed in an unknown way
                yield Entry(str(PurePosixPath(name, member.filename)), depth + 1, error=str(error))
                continue
            with content:
                yield from _member(name, member.filename, depth, Stream(content.read), 1)


def _member(archive: str, path: str, depth: int, stream: Stream, nesting: int) -> Iterator[Entry]:
    parts = [part for part in PurePosixPath(path).parts if part.strip("/") and part != ".."]
    name = str(PurePosixPath(archive, *parts))
    if _TOOL_FOLDERS.isdisjoint(parts):
        # An archive's top folder is usually named for the job, and not for a node.
        inside = max(1, len(parts) - (not path.startswith("./")))
        yield from _open(name, depth + len(parts) if depth else inside, stream, nesting=nesting)
    else:
        yield Entry(name, depth + len(parts), skipped="in a folder of code")
