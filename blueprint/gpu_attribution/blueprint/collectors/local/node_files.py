"""The collector `node_files`: the system and daemon logs of a job's nodes, with their rotated files."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from math import inf
from pathlib import Path, PurePosixPath

from gpu_attribution.blueprint.collectors.clusters import Domains
from gpu_attribution.blueprint.collectors.local.attempt_part import LogPart
from gpu_attribution.blueprint.collectors.local.central_log import CentralLog
from gpu_attribution.blueprint.collectors.local.dated_log import DatedLog
from gpu_attribution.blueprint.collectors.local.reader import FILE_FIXES, FileReader, find_unmounted
from gpu_attribution.blueprint.collectors.local.second_look import FaultSearch, SecondLook, days_around, first_look_span
from gpu_attribution.blueprint.core import path_templates
from gpu_attribution.blueprint.core.connectors import CollectorTraits, Question, Request
from gpu_attribution.blueprint.core.file_access import FileAccess
from gpu_attribution.blueprint.core.path_templates import PathMatch
from gpu_attribution.blueprint.core.settings.backends import FileSettings
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.conclude.coverage import report_late_logs
from gpu_attribution.engine.correlate.ruleset import Ruleset

_TAIL_BYTES = 2**18
# logrotate adds a number or a date to the name. With its `extension` option, that comes before the log's suffix.
_ROTATED = re.compile(
    r"(?P<stem>.+?)(?:\.\d{1,4}|[-_.](?:20\d\d[-_.]?\d\d[-_.]?\d\d(?:[-_.T]?\d{1,10}){0,3}|\d{10}))"
    r"(?P<suffix>\.(?:log|txt|out|err|json))?(?P<compressed>\.(?:gz|xz|zst|zstd|bz2))?"
)
# The usual values of logrotate's `olddir`.
_OLD_FOLDERS = ("old", "oldlogs", "archive", "archived", "rotated")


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

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        # When the logs that are too old to read were last written, by node. None stands for a log of all nodes.
        stale: dict[str | None, float] = {}

        def choose(match: PathMatch, log: DatedLog, modified: float) -> LogPart | str:
            if span := first_look_span(request, log, modified):
                return LogPart(*span)
            stale[match.node] = max(stale.get(match.node, 0), modified)
            return ""

        yield from find_unmounted(self._folders)
        reader, found = self._reader(request), set()
        for item in reader.read(_with_rotated(reader.matches(self.settings.node_logs)), choose):
            found.add(item.node if isinstance(item, Observation) else "")
            yield item
        if None not in found:
            missing = tuple(node for node in request.workload.nodes if node not in found)
            yield Coverage(collector="", status="ok", missing_nodes=missing)
            written = {node: stale.get(node) or stale.get(None, inf) for node in missing}
            late = {node: time for node, time in written.items() if time < request.start.timestamp()}
            yield from report_late_logs(late, source="files.node_logs")

    def second_look(self, request: Request, question: Question) -> Iterator[Observation | Coverage]:
        reader = self._reader(request)
        look = SecondLook(reader, self._search, request, question, self.domains)
        return look.run(_with_rotated(reader.matches(self.settings.node_logs)))

    def clock_offsets(self, request: Request) -> Iterator[tuple[str, float]]:
        """For each log still in use, by how many seconds its last dates are ahead of the file's modification time."""
        reader = self._reader(request)
        central = CentralLog(request.workload.nodes, reader.prefixes_in(request.timezone))
        for match in reader.matches(self.settings.node_logs):
            with contextlib.suppress(OSError, ValueError), reader.open(match.path) as (log, status):
                if status.st_mtime >= days_around(request)[0] and not log.is_compressed:
                    offsets = central.clock_offsets(log.read(max(0, log.size - _TAIL_BYTES), log.size), status.st_mtime)
                    for node, seconds in offsets.items():
                        yield f"{node} in {match.path}" if node and not match.node else match.path, seconds

    @cached_property
    def _search(self) -> FaultSearch:
        return FaultSearch(self.ruleset)

    @property
    def _folders(self) -> list[str]:
        return list(dict.fromkeys(map(path_templates.fixed_folder, self.settings.node_logs)))

    def _reader(self, request: Request) -> FileReader:
        # The operator wrote these paths, so their folders need not be named again as roots.
        access = FileAccess(None, [root.resolve() for root in (*self.settings.roots, *map(Path, self._folders))])
        return FileReader(self.settings, self.ruleset, request, access)


def _with_rotated(matches: Iterable[PathMatch]) -> Iterator[PathMatch]:
    """Yields each log and then its rotated files, which are found even if the log itself does not exist."""
    rotated_in = cache(_rotated_in)
    for match in matches:
        yield match
        if not match.error:
            path = PurePosixPath(match.path)
            yield from (match._replace(path=each) for each in rotated_in(str(path.parent)).get(path.name, ()))


def _rotated_in(folder: str, *, is_olddir: bool = False) -> dict[str, list[str]]:
    """The paths of a folder's rotated files, by the name of the log that they came from."""
    names: set[str] = set()
    # An unreadable folder is reported when the log itself is opened.
    with contextlib.suppress(OSError, ValueError):
        names = set(os.listdir(folder))  # noqa: PTH208
    found: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(names):
        rotated = _ROTATED.fullmatch(name)
        # While a file is being compressed, only the original is whole.
        if rotated and not (rotated["compressed"] and name.removesuffix(rotated["compressed"]) in names):
            found[rotated["stem"] + (rotated["suffix"] or "")].append(f"{folder}/{name}")
        elif name in _OLD_FOLDERS and not is_olddir:
            for log, paths in _rotated_in(f"{folder}/{name}", is_olddir=True).items():
                found[log] += paths
    return found
