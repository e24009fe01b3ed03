"""Collects a user's own files for upload: those that they name, or those that the job wrote."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gpu_attribution.blueprint.collectors.local.job_files import JobFiles
from gpu_attribution.blueprint.collectors.runner import Collected, collect
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.settings.backends import FileSettings
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.evidence.excerpts import compress
from gpu_attribution.blueprint.evidence.files.selection import select
from gpu_attribution.blueprint.evidence.files.streams import describe_error
from gpu_attribution.blueprint.evidence.files.survey import not_read, survey_files
from gpu_attribution.blueprint.evidence.files.walk import Paths
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.spool import Spool
from gpu_attribution.engine.correlate.ruleset import Ruleset

_COLLECT_TIMEOUT_SECONDS = 600


def prepare_upload(paths: Sequence[str], job_id: str | None, ruleset: Ruleset) -> Collected:
    """Compresses what `diagnose PATH --job ID` would read: no source code, no other job's log."""
    collected, spool = Collected(), Spool()
    for path in dict.fromkeys(paths):
        # With an absolute name, a file is recognised when it is found or sent again.
        absolute = path if path == "-" else os.path.abspath(path)  # noqa: PTH100 (links are left as they are)
        with ExitStack() as resources:
            files = Paths([absolute], resources)
            found = survey_files(files.walk(), ruleset.artifact_readers)
            is_folder = Path(absolute).is_dir()
            wanted = {*found.logs, *found.artifacts}
            if is_folder and found.logs:
                _, selected = select(found, job_id)
                wanted = selected.difference(found.collected)
            collected.coverage += [each for each in found.not_read if each.status == "error" or not is_folder]
            for entry in files.walk():
                if entry.stream is None or entry.name not in wanted:
                    continue
                source = entry.name if path == "-" else str(Path(absolute, entry.name))
                header = Header(source=source[-4000:], kind="artifact" if entry.name in found.artifacts else "log")
                try:
                    blocks = compress(iter(partial(entry.stream.read, 2**20), b""), level=1)
                    collected.items.append(EvidenceItem(header, spool.stream(map(spool.add, blocks))))
                except OSError as error:
                    collected.coverage.append(not_read(source, error=describe_error(error)))
    return collected


@dataclass(frozen=True, kw_only=True)
class Whereabouts:
    """Where an attempt's files are, so that its owner can find them as the service would."""

    attempt: Attempt
    job_logs: tuple[str, ...] = ()
    artifacts: tuple[str, ...] = ()
    max_log_mib: int = 4096
    timezone: str = "UTC"

    @classmethod
    def of(cls, attempt: Attempt, files: FileSettings, timezone: str, max_upload_mib: int) -> "Whereabouts":
        return cls(
            attempt=replace(attempt, records={}, coverage=(), pods=()),
            job_logs=files.job_logs,
            artifacts=files.artifacts,
            # A log that is cut to its two ends must leave room in the upload for the others.
            max_log_mib=max(2, min(files.max_log_mib, max_upload_mib // 2)),
            timezone=timezone,
        )

    def collect(self, ruleset: Ruleset) -> Collected:
        """Reads this attempt's part of each file that the job's user owns."""
        settings = FileSettings(
            job_logs=self.job_logs,
            artifacts=self.artifacts,
            max_log_mib=self.max_log_mib,
            timeout=_COLLECT_TIMEOUT_SECONDS,
        )
        return collect({"job_files": (JobFiles(settings, ruleset), settings)}, self.attempt, self.timezone)
