"""The compiled signatures: Hyperscan finds candidate lines, and `re` decides what each one is."""

import copy
import platform
import re
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import hyperscan

from gpu_attribution.engine import cache as disk
from gpu_attribution.engine.errors import RuleError
from gpu_attribution.engine.ruleset import Ruleset, Signature

Hit = tuple[Signature, re.Match[bytes]]

_ROLE_ORDER = {"cause": 0, "downstream": 1, "context": 2}
_NAMED_GROUP = re.compile(r"\(\?P<\w+>")
_kept = threading.local()


@cache
def compiled(pattern: str) -> re.Pattern[bytes]:
    return re.compile(pattern.encode(), re.MULTILINE)


class Finder:
    """Where in a buffer any of some expressions ends. Each thread needs its own."""

    def __init__(self, expressions: Sequence[tuple[int, str]], flags: int, cache_folder: Path | None) -> None:
        self._database = _database(expressions, flags, cache_folder) if expressions else None
        self._scratch = hyperscan.Scratch(self._database) if self._database else None

    def for_another_thread(self) -> "Finder":
        twin = copy.copy(self)
        twin._scratch = self._scratch and self._scratch.clone()
        return twin

    def ends(self, data: bytes | memoryview) -> list[int]:
        found: list[int] = []
        add = found.append
        self._scan(data, lambda _id, _start, end, _flags, _context: add(end))
        found.sort()
        return found

    def ids(self, line: bytes) -> list[int]:
        found: set[int] = set()
        self._scan(line, lambda index, _start, _end, _flags, _context: found.add(index))
        return sorted(found)

    def _scan(self, data: bytes | memoryview, on_match: Callable[[int, int, int, int, object], None]) -> None:
        if self._database is not None and data:
            self._database.scan(data, match_event_handler=on_match, scratch=self._scratch)  # type: ignore[type-var]


class Matcher:
    def __init__(self, ruleset: Ruleset) -> None:
        self._noise = [signature for signature in ruleset.signatures if signature.role == "noise"]
        self._progress = [signature for signature in ruleset.signatures if signature.role == "progress"]
        by_trigger: dict[str, list[Signature]] = {}
        for signature in ruleset.signatures:
            for trigger in signature.triggers:
                by_trigger.setdefault(trigger, []).append(signature)
        self._by_trigger = list(by_trigger.values())
        triggers = list(enumerate(by_trigger))
        self.events = Finder(triggers, 0, ruleset.cache_folder)
        self.ahead = self.events.for_another_thread()
        # Words such as "step" are in too many lines to trigger on, so progress patterns are compiled whole.
        patterns = [(index, _NAMED_GROUP.sub("(?:", each.pattern)) for index, each in enumerate(self._progress)]
        self.progress = Finder(
            patterns, hyperscan.HS_FLAG_PREFILTER | hyperscan.HS_FLAG_MULTILINE, ruleset.cache_folder
        )

    def triggered(self, line: bytes) -> list[Signature]:
        hit = {each.id: each for index in self.events.ids(line + b"\n") for each in self._by_trigger[index]}
        signatures = list(hit.values())
        return signatures + self._noise if any(each.role != "fact" for each in signatures) else signatures

    def step(self, line: bytes) -> tuple[Signature, str] | None:
        """The step that a progress line reports."""
        for signature in self._progress:
            if match := compiled(signature.pattern).search(line):
                return signature, b"/".join(group for group in match.groups() if group).decode(errors="replace")
        return None


def matcher_for(ruleset: Ruleset) -> Matcher:
    """This thread's own, which is kept from one job to the next."""
    if getattr(_kept, "ruleset", None) is not ruleset:
        _kept.matcher, _kept.ruleset = Matcher(ruleset), ruleset
    matcher: Matcher = _kept.matcher
    return matcher


def match_line(signatures: Sequence[Signature], line: bytes) -> list[Hit]:
    """The signatures whose pattern is in the line, the most specific first."""
    hits = [(each, match) for each in signatures if (match := compiled(each.pattern).search(line))]
    hits.sort(key=lambda hit: (-hit[0].priority, _ROLE_ORDER.get(hit[0].role, 3), hit[1].start(), hit[0].id))
    return hits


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
