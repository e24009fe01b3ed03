import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path

from gpu_attribution.blueprint.collectors.clusters import Domains
from gpu_attribution.blueprint.collectors.local.attempt_part import LogPart
from gpu_attribution.blueprint.collectors.local.central_log import CentralLog
from gpu_attribution.blueprint.collectors.local.dated_log import DatedLog
from gpu_attribution.blueprint.collectors.local.reader import FileReader, _unmounted
from gpu_attribution.blueprint.collectors.local.rotation import with_rotated
from gpu_attribution.blueprint.collectors.local.second_look import FaultSearch, SecondLook, days_around, usual_span
from gpu_attribution.blueprint.core import path_templates
from gpu_attribution.blueprint.core.connectors import Question, Request
from gpu_attribution.blueprint.core.file_access import FileAccess
from gpu_attribution.blueprint.core.settings.backends import FileSettings
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.conclude.coverage import report_late_logs
from gpu_attribution.engine.model.ruleset import Ruleset

_TAIL = 2**18


@dataclass(frozen=True)
class NodeFiles:
    settings: FileSettings
    ruleset: Ruleset
    domains: Domains = None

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
