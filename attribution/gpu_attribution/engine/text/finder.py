"""Searches for many expressions at once with Hyperscan, and caches the compiled expressions on disk."""

import platform
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import hyperscan

from gpu_attribution.engine import cache as disk
from gpu_attribution.engine.errors import RuleError

# An id, and a Hyperscan expression. Several expressions may share an id.
Expression = tuple[int, str]


class Finder:
    """Finds the offsets at which any of its expressions ends. Threads may share one: a search releases the GIL."""

    def __init__(self, expressions: Sequence[Expression], flags: int, cache_folder: Path | None) -> None:
        self._database = _load_or_compile(expressions, flags, cache_folder) if expressions else None
        self._per_thread = threading.local()

    def ends(self, data: bytes | memoryview) -> list[int]:
        """The end offset of each match, in order."""
        found: list[int] = []
        add = found.append
        self._scan(data, lambda _id, _start, end, _flags, _context: add(end))
        found.sort()
        return found

    def finds(self, data: bytes | memoryview) -> bool:
        return bool(self.ends_and_ids(data, stop_at=lambda _: True))

    def ends_and_ids(
        self, data: bytes | memoryview, stop_at: Callable[[int], bool] = lambda _: False
    ) -> list[tuple[int, int]]:
        """The end offset and id of each match, in order. The search ends after a match whose id `stop_at` accepts."""
        found: list[tuple[int, int]] = []

        def add(index: int, _start: int, end: int, _flags: int, _context: object) -> bool:
            found.append((end, index))
            return stop_at(index)

        with suppress(hyperscan.ScanTerminated):
            self._scan(data, add)
        return sorted(found)

    def _scan(self, data: bytes | memoryview, on_match: Callable[[int, int, int, int, object], bool | None]) -> None:
        if self._database is None or not data:
            return
        if not hasattr(self._per_thread, "scratch"):
            self._per_thread.scratch = hyperscan.Scratch(self._database)
        self._database.scan(data, match_event_handler=on_match, scratch=self._per_thread.scratch)  # type: ignore[type-var]


def _load_or_compile(expressions: Sequence[Expression], flags: int, cache_folder: Path | None) -> hyperscan.Database:
    # The key includes the processor's architecture, because x86-64 and Grace nodes share home folders.
    key = repr((expressions, flags, vars(hyperscan)["__version__"], platform.machine()))
    name = f"{disk.digest(key.encode())}.hyperscan"
    if stored := disk.load(cache_folder, name):
        with suppress(hyperscan.error):  # it was built for another processor
            database = hyperscan.loadb(stored, hyperscan.HS_MODE_BLOCK)
            database.scratch = hyperscan.Scratch(database)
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
