import platform
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import hyperscan

from gpu_attribution.engine import cache as disk
from gpu_attribution.engine.errors import RuleError


class Finder:
    """Where in a buffer any of some expressions ends. Hyperscan runs without the interpreter's lock."""

    def __init__(self, expressions: Sequence[tuple[int, str]], flags: int, cache_folder: Path | None) -> None:
        self._database = _database(expressions, flags, cache_folder) if expressions else None
        self._own = threading.local()

    def ends(self, data: bytes | memoryview) -> list[int]:
        found: list[int] = []
        add = found.append
        self._scan(data, lambda _id, _start, end, _flags, _context: add(end))
        found.sort()
        return found

    def finds(self, data: bytes | memoryview) -> bool:
        return self.ends_and_ids(data, lambda _: True) is None

    def ends_and_ids(self, data: bytes | memoryview, stop_at: Callable[[int], bool]) -> list[tuple[int, int]] | None:
        """None as soon as `stop_at` is true of an id."""
        found: list[tuple[int, int]] = []

        def add(index: int, _start: int, end: int, _flags: int, _context: object) -> bool:
            found.append((end, index))
            return stop_at(index)

        try:
            self._scan(data, add)
        except hyperscan.ScanTerminated:
            return None
        return sorted(found)

    def ids(self, line: bytes) -> list[int]:
        found: set[int] = set()
        self._scan(line, lambda index, _start, _end, _flags, _context: found.add(index))
        return sorted(found)

    def _scan(self, data: bytes | memoryview, on_match: Callable[[int, int, int, int, object], bool | None]) -> None:
        if self._database is not None and data:
            if not hasattr(self._own, "scratch"):
                self._own.scratch = hyperscan.Scratch(self._database)
            self._database.scan(data, match_event_handler=on_match, scratch=self._own.scratch)  # type: ignore[type-var]


def _database(expressions: Sequence[tuple[int, str]], flags: int, cache_folder: Path | None) -> hyperscan.Database:
    # Home folders are shared between x86-64 and Grace nodes.
    name = (
        disk.digest(repr((expressions, flags, vars(hyperscan)["__version__"], platform.machine())).encode())
        + ".hyperscan"
    )
    if stored := disk.load(cache_folder, name):
        try:
            database = hyperscan.loadb(stored, hyperscan.HS_MODE_BLOCK)
            database.scratch = hyperscan.Scratch(database)
        except hyperscan.error:  # built for another processor
            pass
        else:
            return database
    database = hyperscan.Database()
    try:
        database.compile(
            expressions=[text.encode() for _, text in expressions], ids=[index for index, _ in expressions], flags=flags
        )
    except hyperscan.error as error:
        raise RuleError(f"Hyperscan cannot compile a pattern: {error}") from error
    disk.store(cache_folder, name, hyperscan.dumpb(database))
    return database
