"""Which scheduler an id goes to, and which are swept."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Attempt, Scheduler
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.core.settings.backends import KUEUE, KueueSettings
from gpu_attribution.blueprint.schedulers.kueue.api import NO_CREDENTIALS
from gpu_attribution.engine import Workload
from gpu_attribution.engine.text.wording import shorten

if TYPE_CHECKING:
    from gpu_attribution.blueprint.schedulers.kueue.scheduler import Kueue


def swept_schedulers(config: Config) -> tuple[str, ...]:
    """Kueue comes first, since its evidence does not wait."""
    stated = config.model_fields_set & {"scheduler", "slurm"}
    if config.scheduler == KUEUE:
        return (KUEUE, "slurm") if "slurm" in stated else (KUEUE,)
    if stated or shutil.which("sacct"):
        return (KUEUE, config.scheduler) if config.kueue else (config.scheduler,)
    return (KUEUE,) if config.kueue or KueueSettings().has_credentials() else (config.scheduler,)


def may_use_kueue(config: Config) -> bool:
    """A site's own scheduler may have ids with a slash, and keeps them unless Kueue is asked for."""
    return bool(config.kueue) or config.scheduler in ("slurm", KUEUE)


class Schedulers:
    """`other` is Slurm or the site's own; None where there is only Kueue."""

    def __init__(self, config: Config, other: Scheduler | None) -> None:
        self._config, self._other = config, other
        self.swept = swept_schedulers(config)

    @cached_property
    def kueue(self) -> "Kueue":
        from gpu_attribution.blueprint.schedulers.kueue.scheduler import Kueue

        return Kueue(self._config.kueue or KueueSettings(), self._config.database())

    def __getitem__(self, name: str) -> Scheduler:
        return self.kueue if name == KUEUE or self._other is None else self._other

    def name_for(self, job_id: str) -> str:
        if self._other is None or ("/" in job_id and may_use_kueue(self._config)):
            return KUEUE
        return "slurm" if self._config.scheduler == KUEUE else self._config.scheduler

    def attempts(self, job_id: str, cluster: str | None) -> Sequence[Attempt]:
        name = self.name_for(job_id)
        if name == KUEUE and KUEUE not in self.swept and not KueueSettings().has_credentials():
            raise UnknownJob(f"{shorten(job_id, 80)!r} is not a Slurm job id, and for Kueue {NO_CREDENTIALS}")
        return self[name].attempts(job_id, cluster)

    def ended(self, since: datetime, until: datetime, wanted: Callable[[Workload], bool]) -> Iterator[Attempt]:
        for name in self.swept:
            yield from self[name].ended(since, until, wanted)


def cursor_name(config: Config, scheduler: str) -> str:
    """A cluster that is added to the list starts a new cursor, and so gets its own first sweep."""
    if scheduler == KUEUE:
        kueue = config.kueue or KueueSettings()
        return " ".join((KUEUE, kueue.cluster or kueue.context or "", *sorted(kueue.namespaces))).strip()
    return " ".join((scheduler, *sorted(config.slurm.clusters)))
