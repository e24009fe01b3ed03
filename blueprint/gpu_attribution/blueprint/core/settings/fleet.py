"""The [fleet] table of the configuration."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, Field

from gpu_attribution.blueprint.core.backend import Section
from gpu_attribution.blueprint.core.durations import Duration
from gpu_attribution.engine import Workload

# Not "unplanned maintenance", nor Slurm's "Node unexpectedly rebooted".
_PLANNED = (
    r"(?i)^(?!.*\b(?:unplanned|unscheduled|emergency))(?:.*\b(?:planned|scheduled|maint(?:enance)?|upgrade)\b|reboot)"
)


def _within(seconds: int, hours: int) -> AfterValidator:
    def checked(length: timedelta) -> timedelta:
        if not timedelta(seconds=seconds) <= length <= timedelta(hours=hours):
            raise ValueError(f"should be between {seconds}s and {hours}h")
        return length

    return AfterValidator(checked)


class FleetSettings(Section):
    # Assumed of a job whose logs do not show them.
    checkpoint_interval: Annotated[Duration, _within(1, 16)] = timedelta(hours=1)
    checkpoint_stall: Annotated[Duration, _within(0, 2)] = timedelta(seconds=60)
    restart_time: Annotated[Duration, _within(0, 2)] = timedelta(minutes=10)
    # In GPU-hours. The sweep reads no logs of a smaller success, and so sees none of its checkpoints and recoveries.
    read_successes_from: Annotated[float, Field(ge=0)] = 256
    node_events: bool = True
    # By cluster; it outranks the count of the scheduler or of an import.
    nodes: dict[str, Annotated[int, Field(ge=1, le=10**7)]] = Field(default_factory=dict)
    planned_reasons: re.Pattern[str] = re.compile(_PLANNED)

    def reads_success(self, workload: Workload) -> bool:
        hours = (workload.end - workload.start) / timedelta(hours=1) if workload.start and workload.end else 0
        return hours * (workload.gpu_count or 0) >= self.read_successes_from
