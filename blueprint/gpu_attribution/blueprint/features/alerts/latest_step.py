"""Finds a running job's latest step from the ends of its logs, at a cost that does not grow with them."""

import contextlib
import io
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from heapq import nlargest
from itertools import chain, islice

from gpu_attribution.blueprint.collectors.local.job_files import JobFiles
from gpu_attribution.blueprint.collectors.local.reader import MAX_FILES
from gpu_attribution.blueprint.collectors.registry import build_collectors
from gpu_attribution.blueprint.collectors.runner import collect, serving, with_breakers
from gpu_attribution.blueprint.core import path_templates
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Attempt, Request, traits_of
from gpu_attribution.blueprint.core.file_access import FileAccess
from gpu_attribution.blueprint.core.settings.backends import KueueSettings
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.engine import Observation, Progress
from gpu_attribution.engine.correlate.ruleset import Ruleset

_MAX_LOGS = 16
_TAIL_BYTES = 256 * 2**10
_MAX_POD_LINES, _MAX_LOKI_LINES = 2000, 20_000


class LogTails(JobFiles):
    """Collects only the tails of the job's most recently written logs."""

    def collect(self, request: Request) -> Iterator[Observation]:
        attempt, values = request.attempt, path_templates.placeholder_values(request.attempt)
        access = FileAccess(attempt.uid, [root.resolve() for root in self.settings.roots])
        patterns = (*attempt.logs, *self.settings.job_logs)
        matches = chain.from_iterable(path_templates.expand(each, values, attempt.workload.nodes) for each in patterns)
        modified_at = {}
        for match in islice(matches, MAX_FILES):
            request.seconds_left()  # raises once the time is up
            with contextlib.suppress(OSError, ValueError), access.open(match.path) as file:
                modified_at[match.path] = os.fstat(file.fileno()).st_mtime
        for path in nlargest(_MAX_LOGS, modified_at, key=modified_at.__getitem__):
            with contextlib.suppress(OSError), access.open(path) as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
                yield Observation(source=path, stream=io.BytesIO(file.read(_TAIL_BYTES)), first_line=None)


class LatestStepReader:
    def __init__(self, config: Config, ruleset: Ruleset) -> None:
        self._config, self._ruleset = config, ruleset
        limits = {
            "loki": config.loki and config.loki.model_copy(update={"max_lines": _MAX_LOKI_LINES}),
            "kueue": (config.kueue or KueueSettings()).model_copy(update={"max_lines": _MAX_POD_LINES}),
        }
        offered = build_collectors(config.model_copy(update=limits), ruleset)
        self._collectors = {
            name: each for name, each in with_breakers(offered).items() if "job_logs" in traits_of(each[0]).reads
        }
        self._collectors["job_files"] = LogTails(config.files, ruleset), config.files

    def latest_step(self, attempt: Attempt, since: int) -> str | None:
        """A text that changes whenever the job logs a new step. None if the tails show no step."""
        job, zone = attempt.workload, self._config.zone()
        recent_part = replace(job, start=max(filter(None, (job.start, datetime.fromtimestamp(since, UTC)))))
        # Only the pods at either end are read: the rank that prints the steps is nearly always the first or the last.
        pods = sorted(attempt.pods, key=lambda pod: pod.rank or 0)
        if len(pods) > _MAX_LOGS:
            pods = pods[: _MAX_LOGS // 2] + pods[-_MAX_LOGS // 2 :]
        collectors = serving(self._collectors, job.scheduler)
        items = collect(collectors, replace(attempt, workload=recent_part, pods=tuple(pods)), zone).items
        if not items:
            return None
        deadline = time.monotonic() + self._config.scan_timeout.total_seconds()
        evidence = EvidenceSet(JobFile(timezone=zone), [item._replace(deadline=deadline) for item in items])
        last = max(analyse_evidence(evidence, self._ruleset).timeline.progress, key=_time_and_line, default=None)
        return last and f"{last.step} at {last.at.time}"


def _time_and_line(progress: Progress) -> tuple[float, int]:
    return progress.at.time or 0, progress.at.line
