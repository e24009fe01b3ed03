"""Builds the configured schedulers, and decides which one a job id goes to and which ones are swept."""

import shutil
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.core.config import Config, build_connector, find_plugin
from gpu_attribution.blueprint.core.connectors import Attempt, Scheduler
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.core.settings.backends import KUEUE, KueueSettings
from gpu_attribution.blueprint.schedulers.kueue.api import NO_CREDENTIALS
from gpu_attribution.blueprint.schedulers.slurm.scheduler import Slurm
from gpu_attribution.engine.text.wording import shorten

if TYPE_CHECKING:
    from gpu_attribution.blueprint.schedulers.kueue.scheduler import Kueue


def swept_schedulers(config: Config) -> tuple[str, ...]:
    """The names of the schedulers to sweep. Kueue comes first, because Kubernetes soon deletes its evidence."""
    stated = config.model_fields_set & {"scheduler", "slurm"}
    if config.scheduler == KUEUE:
        return (KUEUE, "slurm") if "slurm" in stated else (KUEUE,)
    if stated or shutil.which("sacct"):
        return (KUEUE, config.scheduler) if config.kueue else (config.scheduler,)
    return (KUEUE,) if config.kueue or KueueSettings().has_credentials() else (config.scheduler,)


def kueue_settings(config: Config) -> KueueSettings | None:
    """None if Kueue is never asked. A site's own scheduler keeps the ids with a slash, unless [kueue] is set."""
    if config.scheduler in ("slurm", KUEUE):
        return config.kueue or KueueSettings()
    return config.kueue


def cursor_name(config: Config, scheduler: str) -> str:
    """Names a sweep's cursor. The name lists the clusters, so that a newly added one gets a first sweep."""
    if scheduler == KUEUE:
        kueue = config.kueue or KueueSettings()
        return " ".join((KUEUE, kueue.cluster or kueue.context or "", *sorted(kueue.namespaces))).strip()
    return " ".join((scheduler, *sorted(config.slurm.clusters)))


class Schedulers:
    """Kueue and at most one other scheduler (Slurm or a plug-in), by name."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.swept = swept_schedulers(config)
        self._other: Scheduler | None = None
        name = config.scheduler
        if name == "slurm" or "slurm" in self.swept:
            self._other = Slurm(config.slurm)
        elif name != KUEUE:
            path = find_plugin("schedulers", name)
            self._other = build_connector(f"schedulers.{name}", path, config.schedulers.get(name, {}))

    @cached_property
    def kueue(self) -> "Kueue":
        from gpu_attribution.blueprint.schedulers.kueue.scheduler import Kueue

        return Kueue(self._config.kueue or KueueSettings(), self._config.database())

    def __getitem__(self, name: str) -> Scheduler:
        return self.kueue if name == KUEUE or self._other is None else self._other

    def name_for(self, job_id: str) -> str:
        """The name of the scheduler that a job id goes to."""
        if self._other is None or ("/" in job_id and kueue_settings(self._config)):
            return KUEUE
        return "slurm" if self._config.scheduler == KUEUE else self._config.scheduler

    def attempts(self, job_id: str, cluster: str | None) -> Sequence[Attempt]:
        name = self.name_for(job_id)
        if name == KUEUE and KUEUE not in self.swept and not KueueSettings().has_credentials():
            raise UnknownJob(f"{shorten(job_id, 80)!r} is not a Slurm job id, and for Kueue {NO_CREDENTIALS}")
        return self[name].attempts(job_id, cluster)
