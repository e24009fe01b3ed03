"""The collectors `job_files` and `node_files`."""

import contextlib
import os
import pwd
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from gpu_attribution.blueprint.backend import Patience
from gpu_attribution.blueprint.collectors.local import templates
from gpu_attribution.blueprint.collectors.local.access import Access
from gpu_attribution.blueprint.collectors.local.dating import DatedLog, TimeReader
from gpu_attribution.blueprint.collectors.local.ownership import Part, own_part
from gpu_attribution.blueprint.collectors.local.region import Region
from gpu_attribution.blueprint.collectors.spool import Spool
from gpu_attribution.blueprint.connectors import Attempt, Request
from gpu_attribution.blueprint.files.streams import describe
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.clock import Clock, parse_zone
from gpu_attribution.engine.diagnosis import CoverageStatus
from gpu_attribution.engine.extract.prefix import Prefixes
from gpu_attribution.engine.ruleset import Ruleset
from gpu_attribution.engine.wording import listed

MOST_FILES = 200_000
# Up to here a file is copied at once, so that nothing can change it while the job is diagnosed.
_SMALL = 2**20
_MOST_COPIED = 64 * 2**20
_MOST_COUNTED = 256 * 2**20
# A node's earlier faults are findings, and some rules count them.
_HISTORY = 86400
_AFTERMATH = 600
_MOST_NOTES = 20

# Gives the part of a log to read, or the reason that there is none; an empty one is not worth telling.
_Chooser = Callable[[str, DatedLog, float], Part | str]


class FileSettings(Patience):
    job_logs: tuple[Annotated[str, AfterValidator(lambda t: templates.validated(t, templates.JOB_FIELDS))], ...] = ()
    node_logs: tuple[Annotated[str, AfterValidator(lambda t: templates.validated(t, templates.NODE_FIELDS))], ...] = ()
    roots: tuple[Path, ...] = ()
    max_log_mib: Annotated[int, Field(ge=2)] = 4096


class _Reading:
    """One collector's pass over one job's files."""

    def __init__(self, settings: FileSettings, ruleset: Ruleset, request: Request, access: Access) -> None:
        self._settings, self._request, self._access = settings, request, access
        self._spool, self._copied, self._notes = Spool(), 0, 0
        self._seen: set[tuple[int, int]] = set()

        @cache
        def reader_in(zone: str) -> TimeReader:
            return Prefixes(ruleset, Clock(parse_zone(zone), request.start.timestamp())).time_of

        self._reader_in = reader_in

    def read(self, patterns: Iterable[str], choose: _Chooser) -> Iterator[Observation | Coverage]:
        values, nodes = templates.values_of(self._request.attempt), self._request.workload.nodes
        for match in chain.from_iterable(templates.expand(each, values, nodes) for each in patterns):
            self._request.seconds_left()
            if len(self._seen) == MOST_FILES:
                yield Coverage(collector="", status="partial", error=f"only the first {MOST_FILES:,} files were read")
                return
            try:
                yield from self._read_one(match, choose)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
                continue
            except OSError as error:
                yield from self._note("error", match.path, describe(error))

    def _read_one(self, match: templates.Match, choose: _Chooser) -> Iterator[Observation | Coverage]:
        if match.error:
            raise match.error
        with self._access.open(match.path) as file:
            status = os.fstat(file.fileno())
            if (status.st_dev, status.st_ino) in self._seen:
                return
            self._seen.add((status.st_dev, status.st_ino))
            log = DatedLog(file, status.st_size, self._reader_in, self._request.timezone)
            part = choose(match.path, log, status.st_mtime)
            if isinstance(part, str):
                yield from self._note("empty", match.path, part) if part else ()
                return
            spans, half = {match.path: (part.start, part.end)}, self._settings.max_log_mib * 2**19
            if min(part.end - part.start, status.st_blocks * 512) > 2 * half and not log.is_packed:
                spans = {
                    match.path: (part.start, part.start + half),
                    f"{match.path} (end)": (part.end - half, part.end),
                }
                yield from self._note("partial", match.path, "only its two ends were read (files.max_log_mib)")
            for source, (start, end) in spans.items():
                small = end - start <= _SMALL and self._copied < _MOST_COPIED
                self._copied += small * (end - start)
                yield Observation(
                    source=source,
                    stream=self._spool.stream([self._spool.add(log.read(start, end))])
                    if small
                    else Region(self._access, match.path, status.st_ino, start, end, self._settings.timeout),
                    node=match.node,
                    rank=match.rank,
                    timezone=part.timezone,
                    first_line=1 + log.lines_before(start) if start <= _MOST_COUNTED else None,
                    uncertain=part.uncertain,
                )

    def _note(self, status: CoverageStatus, path: str, error: str) -> Iterator[Coverage]:
        self._notes += 1
        if self._notes <= _MOST_NOTES:
            yield Coverage(collector="", status=status, source=path, error=error)


@dataclass(frozen=True)
class JobFiles:
    settings: FileSettings
    ruleset: Ruleset

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        attempt = request.attempt
        named = [each for each in attempt.logs if each != os.devnull]
        access = Access(_uid(attempt), [root.resolve() for root in self.settings.roots])
        reading, found = _Reading(self.settings, self.ruleset, request, access), False
        # A program that writes its own log may well add to it in each attempt.
        for patterns, appends in ((named, attempt.appends), (self.settings.job_logs, True)):
            for item in reading.read(patterns, partial(own_part, request, appends=appends)):
                found = True
                yield item
        if not found:
            folders = filter(None, [attempt.placeholders.get("work_dir")] if named else ())
            reason = _why_no_log(attempt, [*named, *self.settings.job_logs])
            yield from [*_unmounted(folders)] or [Coverage(collector="", status="empty", error=reason)]


@dataclass(frozen=True)
class NodeFiles:
    settings: FileSettings
    ruleset: Ruleset

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        since, until = request.start.timestamp() - _HISTORY, request.end.timestamp() + _AFTERMATH

        def choose(_: str, log: DatedLog, modified: float) -> Part | str:
            if modified < since:
                return ""
            if log.size <= _SMALL or log.is_packed:
                return Part(0, log.size)
            before, after = log.gap_at(since).before, log.gap_at(until).after
            return Part(before.start if before else 0, after.end if after else log.size)

        folders = dict.fromkeys(map(templates.fixed_folder, self.settings.node_logs))
        yield from _unmounted(folders)
        # The operator wrote these paths, so their folders need not be named again as roots.
        access = Access(None, [root.resolve() for root in (*self.settings.roots, *map(Path, folders))])
        heard = set()
        for item in _Reading(self.settings, self.ruleset, request, access).read(self.settings.node_logs, choose):
            heard.add(item.node if isinstance(item, Observation) else "")
            yield item
        if None not in heard:
            missing = tuple(node for node in request.workload.nodes if node not in heard)
            yield Coverage(collector="", status="ok", missing_nodes=missing)


def _unmounted(folders: Iterable[str]) -> Iterator[Coverage]:
    """Unlike a missing file, these may be back for a later try."""
    for folder in folders:
        if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises where it may not look)
            yield Coverage(collector="", status="error", source=folder, error="no such folder; is it mounted here?")


def _uid(attempt: Attempt) -> int | None:
    with contextlib.suppress(KeyError, ValueError):
        if attempt.uid is None and attempt.workload.user and attempt.workload.scheduler != "static":
            return pwd.getpwnam(attempt.workload.user).pw_uid
    return attempt.uid


def _why_no_log(attempt: Attempt, patterns: list[str]) -> str:
    if patterns:
        values = templates.values_of(attempt)
        shown = [each.format_map(_Wildcards(values)) for each in patterns]
        return f"no log at {listed(list(dict.fromkeys(shown)))}"
    if attempt.logs:
        return "the job sent its output to /dev/null"
    return "no log file is known, as for an interactive job; name one in files.job_logs"


class _Wildcards(dict[str, str]):
    def __missing__(self, key: str) -> str:
        return "*"
