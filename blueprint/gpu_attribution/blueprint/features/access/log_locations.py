"""What the service tells a job's owner, so that they can find its files as the service would."""

from dataclasses import dataclass, replace

from gpu_attribution.blueprint.collectors.local.collectors import JobFiles
from gpu_attribution.blueprint.collectors.local.reading import FileSettings
from gpu_attribution.blueprint.collectors.runner import Collected, collect
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.engine.model.ruleset import Ruleset

_SECONDS_TO_FIND = 600


@dataclass(frozen=True, kw_only=True)
class Whereabouts:
    """An attempt, and the templates of its files' paths."""

    attempt: Attempt
    job_logs: tuple[str, ...] = ()
    artifacts: tuple[str, ...] = ()
    max_log_mib: int = 4096
    timezone: str = "UTC"

    @classmethod
    def of(cls, attempt: Attempt, files: FileSettings, timezone: str, most_mib: int) -> "Whereabouts":
        return cls(
            attempt=replace(attempt, records={}, coverage=(), pods=()),
            job_logs=files.job_logs,
            artifacts=files.artifacts,
            # A log that is cut to its two ends must leave room in the upload for the others.
            max_log_mib=max(2, min(files.max_log_mib, most_mib // 2)),
            timezone=timezone,
        )

    def collect(self, ruleset: Ruleset) -> Collected:
        """Only this attempt's part of files that the job's user owns."""
        settings = FileSettings(
            job_logs=self.job_logs, artifacts=self.artifacts, max_log_mib=self.max_log_mib, timeout=_SECONDS_TO_FIND
        )
        return collect({"job_files": (JobFiles(settings, ruleset), settings)}, self.attempt, self.timezone)
