import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path, PurePosixPath
from typing import Self

from gpu_attribution.blueprint.collectors.clusters import Domains
from gpu_attribution.blueprint.collectors.local.attempt_part import LogPart
from gpu_attribution.blueprint.collectors.local.central_log import CentralLog
from gpu_attribution.blueprint.collectors.local.dated_log import DatedLog
from gpu_attribution.blueprint.collectors.local.reader import FILE_FIXES, FileReader, _unmounted
from gpu_attribution.blueprint.collectors.local.second_look import FaultSearch, SecondLook, days_around, usual_span
from gpu_attribution.blueprint.core import path_templates
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import CollectorTraits, Question, Request
from gpu_attribution.blueprint.core.file_access import FileAccess
from gpu_attribution.blueprint.core.path_templates import PathMatch
from gpu_attribution.blueprint.core.settings.backends import FileSettings
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.conclude.coverage import report_late_logs
from gpu_attribution.engine.correlate.ruleset import Ruleset

_TAIL = 2**18


@dataclass(frozen=True)
class NodeFiles:
    settings: FileSettings
    ruleset: Ruleset
    domains: Domains = None

    traits = CollectorTraits(
        reads=("node_logs",),
        label="node logs",
        fixes=FILE_FIXES,
        missing_nodes_fix="See that files.node_logs fits where these nodes' logs are.",
    )

    @classmethod
    def from_config(cls, config: Config, ruleset: Ruleset) -> Self:
        return cls(config.files, ruleset, config.node_domains)

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        # By node, or None for a log of all nodes: when the logs that were too old to read were last written.
        stale: dict[str | None, float] = {}

        def choose(match: path_templates.PathMatch, log: DatedLog, modified: float) -> LogPart | str:
            if span := usual_span(request, log, modified):
                return LogPart(*span)
            stale[match.node] = max(stale.get(match.node, 0), modified)
            return ""

        yield from _unmounted(self._folders, may_be_empty=False)
        reading, heard = self._reading(request), set()
        for item in reading.read(with_rotated(reading.matches(self.settings.node_logs)), choose):
            heard.add(item.node if isinstance(item, Observation) else "")
            yield item
        if None not in heard:
            missing = tuple(node for node in request.workload.nodes if node not in heard)
            yield Coverage(collector="", status="ok", missing_nodes=missing)
            written = {node: stale.get(node) or stale.get(None, inf) for node in missing}
            late = {node: time for node, time in written.items() if time < request.start.timestamp()}
            yield from report_late_logs(late, source="files.node_logs")

    def look_further(self, request: Request, question: Question) -> Iterator[Observation | Coverage]:
        reading = self._reading(request)
        look = SecondLook(reading, self._search, request, question, self.domains)
        return look.run(with_rotated(reading.matches(self.settings.node_logs)))

    def clock_offsets(self, request: Request) -> Iterator[tuple[str, float]]:
        """By how much the last dates in each log that is still in use are ahead of when the file was written."""
        reading = self._reading(request)
        central = CentralLog(request.workload.nodes, reading.prefixes_in(request.timezone))
        for match in reading.matches(self.settings.node_logs):
            with contextlib.suppress(OSError, ValueError), reading.open(match.path) as (log, status):
                if status.st_mtime >= days_around(request)[0] and not log.is_packed:
                    offsets = central.clock_offsets(log.read(max(0, log.size - _TAIL), log.size), status.st_mtime)
                    for node, seconds in offsets.items():
                        yield f"{node} in {match.path}" if node and not match.node else match.path, seconds

    @cached_property
    def _search(self) -> FaultSearch:
        return FaultSearch(self.ruleset)

    @property
    def _folders(self) -> list[str]:
        return list(dict.fromkeys(map(path_templates.fixed_folder, self.settings.node_logs)))

    def _reading(self, request: Request) -> FileReader:
        # The operator wrote these paths, so their folders need not be named again as roots.
        access = FileAccess(None, [root.resolve() for root in (*self.settings.roots, *map(Path, self._folders))])
        return FileReader(self.settings, self.ruleset, request, access)


# A number, or a date as `dateformat` may write it. With `extension`, it stands before the log's own suffix.
_ROTATED = re.compile(
    r"(?P<stem>.+?)(?:\.\d{1,4}|[-_.](?:20\d\d[-_.]?\d\d[-_.]?\d\d(?:[-_.T]?\d{1,10}){0,3}|\d{10}))"
    r"(?P<suffix>\.(?:log|txt|out|err|json))?(?P<packed>\.(?:gz|xz|zst|zstd|bz2))?"
)
# The usual values of `olddir`.
_OLD_FOLDERS = ("old", "oldlogs", "archive", "archived", "rotated")


def with_rotated(matches: Iterable[PathMatch]) -> Iterator[PathMatch]:
    """Each log, and then its rotated files. They are found even while the log itself is yet to be made again."""
    listings: dict[str, dict[str, list[str]]] = {}
    for match in matches:
        yield match
        if not match.error:
            path = PurePosixPath(match.path)
            if (folder := str(path.parent)) not in listings:
                listings[folder] = _rotated_in(folder)
            yield from (match._replace(path=each) for each in listings[folder].get(path.name, ()))


def _rotated_in(folder: str, *, is_old: bool = False) -> dict[str, list[str]]:
    """Paths, by the name of the log that they were."""
    names: set[str] = set()
    # What is wrong with the folder shows when the log itself is opened.
    with contextlib.suppress(OSError, ValueError):
        names = set(os.listdir(folder))  # noqa: PTH208
    found: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(names):
        rotated = _ROTATED.fullmatch(name)
        # While a file is being compressed, only the original is whole.
        if rotated and not (rotated["packed"] and name.removesuffix(rotated["packed"]) in names):
            found[rotated["stem"] + (rotated["suffix"] or "")].append(f"{folder}/{name}")
        elif name in _OLD_FOLDERS and not is_old:
            for log, paths in _rotated_in(f"{folder}/{name}", is_old=True).items():
                found[log] += paths
    return found
