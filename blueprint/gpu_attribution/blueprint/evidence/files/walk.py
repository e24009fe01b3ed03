"""Goes through paths and yields every file in them, unpacked. Nothing is extracted to disk."""

import io
import os
import shutil
import stat
import sys
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, NamedTuple, Protocol, cast

from gpu_attribution.blueprint.evidence.files.archives import Member, tar_members, zip_members
from gpu_attribution.blueprint.evidence.files.limits import LimitExceeded, ReadBudget, UnpackMeter
from gpu_attribution.blueprint.evidence.files.streams import READ_ERRORS, FileStream, decompress, describe_error, is_tar
from gpu_attribution.engine.errors import InputError, WrongCall
from gpu_attribution.engine.text.wording import shorten

if TYPE_CHECKING:
    from gpu_attribution.blueprint.evidence.manifest import Header

STDIN = "-"

_DEEPEST_ARCHIVE, _DEEPEST_FOLDER = 4, 100
_LONGEST_PATH = 1024
_TOOL_FOLDERS = {".git", ".hg", "__pycache__", "node_modules", "site-packages", "__MACOSX"}


class PlainFile(NamedTuple):
    """One that is neither packed nor in an archive, so that any process can read it again."""

    name: str
    path: str
    depth: int
    size: int


@dataclass(frozen=True)
class FoundFile:
    """A file, with either its content or the reason that it has none to give."""

    name: str
    # How many parts of the name lie inside what the user pointed at; 0 for a file that they named.
    depth: int
    stream: FileStream | None = None
    error: str | None = None
    skipped: str | None = None
    header: "Header | None" = None
    plain: PlainFile | None = None


class Walkable(Protocol):
    def walk(self, on_read: Callable[[int], None] | None = None) -> Iterator[FoundFile]: ...


class Paths:
    """Can be walked twice: once to learn what is there, and once to read it."""

    def __init__(self, paths: Sequence[str], resources: ExitStack) -> None:
        self._paths = sorted(set(paths))
        self._resources = resources
        self._pipes: dict[str, FileStream | IO[bytes]] = {}
        self._allowance = ReadBudget()
        self.bytes_on_disk = 0
        self._set_apart: set[str] = set()
        # The largest size at which each file was seen.
        self._sizes: dict[str, int] = {}
        for path in self._paths:
            if path != STDIN and not os.path.lexists(path):
                raise WrongCall(f"{path}: no such file or folder")

    def walk(self, on_read: Callable[[int], None] | None = None) -> Iterator[FoundFile]:
        seen: set[tuple[int, int]] = set()
        self._allowance, self.bytes_on_disk = ReadBudget(), 0
        alone = len(self._paths) == 1
        for path in self._paths:
            if path == STDIN and sys.stdin is None:
                raise InputError("standard input is closed")
            if path == STDIN:
                yield from self._pipe("stdin", sys.stdin.buffer.read, on_read)
            else:
                yield from self._visit(os.fspath(Path(path)), Path(path).as_posix(), 0, alone, seen, on_read)

    def set_apart(self, files: Collection[PlainFile]) -> Iterator[FoundFile]:
        """Gives a walk of these files, which later walks leave out."""
        self._set_apart.update(file.path for file in files)
        apart = Paths((), self._resources)
        apart._sizes = self._sizes
        return apart._revisit(files)

    def _revisit(self, files: Iterable[PlainFile]) -> Iterator[FoundFile]:
        for file in files:
            yield from self._visit(file.path, file.name, file.depth, False, set(), None)

    def _visit(
        self,
        path: str,
        name: str,
        depth: int,
        alone: bool,
        seen: set[tuple[int, int]],
        on_read: Callable[[int], None] | None,
    ) -> Iterator[FoundFile]:
        self._allowance.count_file()
        if path in self._set_apart:
            return
        try:
            status = os.stat(path)  # noqa: PTH116  pathlib would double the time of a walk
            if (status.st_dev, status.st_ino) in seen:  # by a link, or named twice
                return
            seen.add((status.st_dev, status.st_ino))
            if stat.S_ISDIR(status.st_mode):
                if depth and (Path(path).name in _TOOL_FOLDERS or Path(path, "pyvenv.cfg").exists()):
                    yield FoundFile(name, depth, skipped="a folder of code")
                    return
                if depth > _DEEPEST_FOLDER:
                    raise LimitExceeded(f"folders are nested more than the limit of {_DEEPEST_FOLDER} deep")
                with os.scandir(path) as listing:
                    children = sorted((child.is_symlink(), child.name) for child in listing)
                folder = "" if alone or name == "." else name.removesuffix("/") + "/"
                for _, child in children:
                    yield from self._visit(f"{path}/{child}", folder + child, depth + 1, False, seen, on_read)
            elif stat.S_ISREG(status.st_mode):
                self.bytes_on_disk += status.st_size
                meter = UnpackMeter(self._allowance)
                if path.endswith(".zip") and zipfile.is_zipfile(path):
                    yield from _archive(name, depth, zip_members(Path(path), meter), meter, alone)
                    return
                with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                    plain = PlainFile(name, path, depth, status.st_size)
                    size = self._sizes[path] = max(status.st_size, self._sizes.get(path, 0))
                    stream = FileStream(meter.stored(_unless_shrunk(file, size)), on_read)
                    yield from _open(name, depth, stream, meter, alone, plain=plain)
            elif depth == 0 and stat.S_ISFIFO(status.st_mode):
                yield from self._pipe(name, None if name in self._pipes else self._open_pipe(Path(path)), on_read)
            else:
                yield FoundFile(name, depth, error="not a regular file")
        except READ_ERRORS as error:
            yield FoundFile(name, depth, error=describe_error(error))

    def _open_pipe(self, path: Path) -> Callable[[int], bytes]:
        return self._resources.enter_context(path.open("rb")).read

    def _pipe(
        self, name: str, read: Callable[[int], bytes] | None, on_read: Callable[[int], None] | None
    ) -> Iterator[FoundFile]:
        """A pipe is read once. Only an archive in it has to be read twice, and is kept in a nameless temporary file."""
        if name not in self._pipes and read:
            meter = UnpackMeter(self._allowance)
            stream = self._pipes[name] = decompress(FileStream(meter.stored(read)), meter)
            meter.begin(stream.head)
            if is_tar(stream.head):
                copy = self._pipes[name] = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                try:
                    shutil.copyfileobj(cast(IO[bytes], stream), copy)
                except OSError as error:
                    raise InputError(f"{name}: cannot read the archive: {describe_error(error)}") from error
        pipe = self._pipes[name]
        if isinstance(pipe, FileStream):
            yield FoundFile(name, 0, FileStream(pipe.read, on_read) if on_read else pipe)
        else:
            pipe.seek(0)
            meter = UnpackMeter(self._allowance)
            yield from _open(name, 0, FileStream(meter.stored(pipe.read), on_read), meter, len(self._paths) == 1)


def _unless_shrunk(file: io.FileIO, size: int) -> Callable[[int], bytes]:
    """A file that logrotate or a requeue empties would otherwise just seem to end early."""

    def read(count: int) -> bytes:
        data = file.read(count)
        # A file in /proc has content but no size.
        if size and count and not data and os.fstat(file.fileno()).st_size < max(size, file.tell()):
            raise OSError("it shrank while it was being read")
        return data

    return read


def _open(
    name: str,
    depth: int,
    packed: FileStream,
    meter: UnpackMeter,
    alone: bool = False,
    nesting: int = 0,
    plain: PlainFile | None = None,
) -> Iterator[FoundFile]:
    stream = decompress(packed, meter)
    meter.begin(stream.head)
    if not is_tar(stream.head):
        yield FoundFile(name, depth, stream, plain=plain if stream is packed else None)
    elif nesting == _DEEPEST_ARCHIVE:
        yield FoundFile(name, depth, error=f"archives are nested more than the limit of {_DEEPEST_ARCHIVE} deep")
    else:
        yield from _archive(name, depth, tar_members(stream, meter), meter, alone, nesting)


def _archive(
    name: str, depth: int, members: Iterator[Member], meter: UnpackMeter, alone: bool, nesting: int = 0
) -> Iterator[FoundFile]:
    try:
        for member in members:
            yield from _member("" if alone else name, member, depth, meter, nesting + 1)
    except LimitExceeded as error:
        yield FoundFile(name, depth, error=describe_error(error))
    except READ_ERRORS as error:
        yield FoundFile(name, depth, error=f"the archive is damaged: {describe_error(error)}")


def _member(archive: str, member: Member, depth: int, meter: UnpackMeter, nesting: int) -> Iterator[FoundFile]:
    parts = [part for part in member.path[: _LONGEST_PATH + 1].split("/") if part not in ("", ".", "..")]
    name = str(PurePosixPath(archive, *parts))
    if len(member.path) > _LONGEST_PATH:
        yield FoundFile(shorten(name, 200), depth + 1, error=f"its path is longer than the limit of {_LONGEST_PATH:,}")
    elif member.read is None:
        yield FoundFile(name, depth + 1, error=member.problem)
    elif _TOOL_FOLDERS.isdisjoint(parts):
        # An archive's top folder is usually named for the job, and not for a node.
        inside = max(1, len(parts) - (not member.path.startswith("./")))
        yield from _open(name, depth + len(parts) if depth else inside, FileStream(member.read), meter, nesting=nesting)
    else:
        yield FoundFile(name, depth + len(parts), skipped="in a folder of code")
