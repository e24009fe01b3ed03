"""The collectors `job_files` and `node_files`."""

import contextlib
import os
import pwd
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from gpu_attribution.blueprint.backend import Patience
from gpu_attribution.blueprint.collectors.local import templates
from gpu_attribution.blueprint.collectors.local.access import Access
from gpu_attribution.blueprint.collectors.local.attempt_part import seam_at
from gpu_attribution.blueprint.collectors.local.dating import DatedLog
from gpu_attribution.blueprint.collectors.local.region import Region
from gpu_attribution.blueprint.collectors.spool import Spool
from gpu_attribution.blueprint.connectors import Attempt, Request
from gpu_attribution.blueprint.files.streams import describe, is_packed
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.clock import Clock, parse_zone
from gpu_attribution.engine.extract.prefix import Prefixes
from gpu_attribution.engine.inputs import WINDOW_GRACE_SECONDS
from gpu_attribution.engine.ruleset import Ruleset
from gpu_attribution.engine.wording import listed

MOST_FILES = 200_000
# Up to here a file is copied at once, so that nothing can change it while the job is diagnosed.
_SMALL = 2**20
_MOST_COPIED = 64 * 2**20
_MOST_COUNTED = 256 * 2**20
# A file server's clock may differ from the scheduler's.
_CLOCK_SLACK = 60
# A node's earlier faults are findings, and some rules count them.
_HISTORY = 86400
_AFTERMATH = 600
_MOST_NOTES = 20


class FileSettings(Patience):
    job_logs: tuple[Annotated[str, AfterValidator(lambda t: templates.validated(t, templates.JOB_FIELDS))], ...] = ()
    node_logs: tuple[Annotated[str, AfterValidator(lambda t: templates.validated(t, templates.NODE_FIELDS))], ...] = ()
    roots: tuple[Path, ...] = ()


class _Part(NamedTuple):
    start: int
    end: int


# Gives the part of a log to read, or the reason that there is none.
_Chooser = Callable[[templates.Match, DatedLog, float], _Part | str]


class _Files:
    def __init__(self, settings: FileSettings, ruleset: Ruleset) -> None:
        self._settings, self._ruleset = settings, ruleset

    def _read(
        self, request: Request, matches: Iterable[templates.Match], access: Access, choose: _Chooser
    ) -> Iterator[Observation | Coverage]:
        clock = Clock(parse_zone(request.timezone), request.start.timestamp())
        time_of = Prefixes(self._ruleset, clock).time_of
        spool, copied, notes, seen = Spool(), 0, 0, set()
        for count, match in enumerate(islice(matches, MOST_FILES + 1)):
            request.seconds_left()
            if count == MOST_FILES:
                yield Coverage(collector="", status="partial", error=f"only the first {MOST_FILES:,} files were read")
                return
            try:
                with access.open(match.path) as file:
                    status = os.fstat(file.fileno())
                    if (status.st_dev, status.st_ino) in seen:
                        continue
                    seen.add((status.st_dev, status.st_ino))
                    log = DatedLog(file, status.st_size, time_of)
                    part = choose(match, log, status.st_mtime)
                    if isinstance(part, str):
                        if part and (notes := notes + 1) <= _MOST_NOTES:
                            yield Coverage(collector="", status="empty", source=match.path, error=part)
                        continue
                    small = part.end - part.start <= _SMALL and copied < _MOST_COPIED
                    copied += small * (part.end - part.start)
                    yield Observation(
                        source=match.path,
                        stream=spool.stream([spool.add(log.read(*part))])
                        if small
                        else Region(access, match.path, status.st_ino, *part, self._settings.timeout),
                        node=match.node,
                        rank=match.rank,
                        first_line=1 + log.lines_before(part.start) if part.start <= _MOST_COUNTED else None,
                    )
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
                continue
            except OSError as error:
                if (notes := notes + 1) <= _MOST_NOTES:
                    yield Coverage(collector="", status="error", source=match.path, error=describe(error))

    def _roots(self, *more: str) -> list[Path]:
        return [root.resolve() for root in (*self._settings.roots, *map(Path, more))]


class JobFiles(_Files):
    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        attempt = request.attempt
        patterns = [each for each in (*attempt.logs, *self._settings.job_logs) if each != os.devnull]
        values = templates.values_of(attempt)
        matches = chain.from_iterable(templates.expand(each, values, attempt.workload.nodes) for each in patterns)
        found = False
        for item in self._read(request, matches, Access(_uid(attempt), self._roots()), _job_chooser(request)):
            found = True
            yield item
        if not found:
            yield Coverage(collector="", status="empty", error=_why_no_log(attempt, patterns))


class NodeFiles(_Files):
    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        patterns, nodes = self._settings.node_logs, request.workload.nodes
        since, until = request.start.timestamp() - _HISTORY, request.end.timestamp() + _AFTERMATH

        def choose(_: templates.Match, log: DatedLog, modified: float) -> _Part | str:
            if modified < since:
                return ""
            if log.size <= _SMALL or is_packed(log.read(0, 16)):
                return _Part(0, log.size)
            before, after = log.gap_at(since).before, log.gap_at(until).after
            return _Part(before.start if before else 0, after.end if after else log.size)

        values = templates.values_of(request.attempt)
        matches = chain.from_iterable(templates.expand(each, values, nodes) for each in patterns)
        # The operator wrote these paths, so their folders need not be named again as roots.
        access = Access(None, self._roots(*map(templates.fixed_folder, patterns)))
        heard = set()
        for item in self._read(request, matches, access, choose):
            heard.add(item.node if isinstance(item, Observation) else "")
            yield item
        if None not in heard:
            yield Coverage(collector="", status="ok", missing_nodes=tuple(node for node in nodes if node not in heard))


def _job_chooser(request: Request) -> _Chooser:
    attempt, workload = request.attempt, request.workload
    began, starts = request.start.timestamp(), [start.timestamp() for start in attempt.all_starts]
    closed = workload.end.timestamp() + WINDOW_GRACE_SECONDS if workload.end else None
    rerun = attempt.next_start.timestamp() if attempt.next_start else None
    ids = "|".join(map(re.escape, {str(workload.id).partition("_")[0], *attempt.aliases}))

    def choose(match: templates.Match, log: DatedLog, modified: float) -> _Part | str:
        if modified < began - _CLOCK_SLACK:
            return "last written before this attempt began"
        if not log.size or is_packed(log.read(0, 16)):
            return _Part(0, log.size)
        # Without the job's id in it, the same path serves every job that the script starts.
        shared = not re.search(rf"(?<!\d)0*(?:{ids})(?!\d)", match.path)
        start, end = 0, log.size
        if (workload.attempt or 1) > 1 or (shared and attempt.appends):
            start = seam_at(log, began, starts, attempt.appends).start
        if rerun and modified >= rerun:
            end = seam_at(log, rerun, starts, attempt.appends).end
            if end <= start:
                undated = "no line in it tells this attempt's part from the next one's"
                return undated if attempt.appends else "the requeue emptied it; submit with --open-mode=append"
        elif shared and closed and modified > closed + _CLOCK_SLACK:
            before, after = log.gap_at(closed)
            if before is None or before.time < began:
                return "written to after the job ended, and no line in it is dated while the job ran"
            end = after.start if after else end
        return _Part(start, end)

    return choose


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
