"""The tables of the fleet's statistics: [fleet], [history] and [racks]."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from gpu_attribution.blueprint.core.backend import Section
from gpu_attribution.blueprint.core.periods import Duration
from gpu_attribution.engine import Workload

# Matches planned work, but not "unplanned maintenance" or Slurm's "Node unexpectedly rebooted".
_PLANNED_REASONS = (
    r"(?i)^(?!.*\b(?:unplanned|unscheduled|emergency))(?:.*\b(?:planned|scheduled|maint(?:enance)?|upgrade)\b|reboot)"
)


def _duration_between(seconds: int, hours: int) -> AfterValidator:
    def validate(length: timedelta) -> timedelta:
        if not timedelta(seconds=seconds) <= length <= timedelta(hours=hours):
            raise ValueError(f"should be between {seconds}s and {hours}h")
        return length

    return AfterValidator(validate)


class FleetSettings(Section):
    # These three are assumed for a job whose logs do not show them.
    checkpoint_interval: Annotated[Duration, _duration_between(1, 16)] = timedelta(hours=1)
    checkpoint_stall: Annotated[Duration, _duration_between(0, 2)] = timedelta(seconds=60)
    restart_time: Annotated[Duration, _duration_between(0, 2)] = timedelta(minutes=10)
    # The GPU-hours from which the sweep reads all of a successful job's logs, to see its checkpoints and recoveries.
    read_successes_from: Annotated[float, Field(ge=0)] = 256
    node_events: bool = True
    # The number of nodes in each cluster. It overrides the count from the scheduler or from an import.
    nodes: dict[str, Annotated[int, Field(ge=1, le=10**7)]] = Field(default_factory=dict)
    planned_reasons: re.Pattern[str] = re.compile(_PLANNED_REASONS)

    def reads_success(self, workload: Workload) -> bool:
        hours = (workload.end - workload.start) / timedelta(hours=1) if workload.start and workload.end else 0
        return hours * (workload.gpu_count or 0) >= self.read_successes_from


class HistorySettings(Section):
    # How far back the search for suspects, and a diagnosis's look at history, go.
    window: Annotated[Duration, Field(ge=timedelta(days=1), le=timedelta(days=366))] = timedelta(days=30)
    # Whether a diagnosis takes the history of its GPUs and nodes into account.
    cite: bool = True
    # Whether the sweep reads the fleet's NVLink counters from Prometheus.
    link_counters: bool = True
    # `ibnetdiscover` output or CSV: one file, or one for each cluster.
    cabling: Path | dict[str, Path] | None = None

    def cabling_of(self, cluster: str) -> Path | None:
        return self.cabling.get(cluster) if isinstance(self.cabling, dict) else self.cabling


class RackSettings(Section):
    # False where Slurm's blocks are something other than NVLink domains.
    enabled: bool = True
    # A file that lists the NVLink domains. If set, the scheduler is not asked for them.
    file: Path | None = None
    label: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9./_-]{0,316}$")] = "nvidia.com/gpu.clique"
    # Seconds for one call to the scheduler.
    timeout: Annotated[float, Field(gt=0, le=3600)] = 10
    # Partitions, QOS and priority classes whose jobs all write checkpoints, or are all interactive.
    checkpointing: tuple[str, ...] = ()
    interactive: tuple[str, ...] = ()
    # These are assumed for a job that does not state its own.
    checkpoint_interval: Duration = timedelta(hours=1)
    restart_time: Duration = timedelta(minutes=10)
