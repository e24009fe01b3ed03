"""The [racks] table of the configuration."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

from pydantic import Field

from gpu_attribution.blueprint.core.backend import Section
from gpu_attribution.blueprint.core.durations import Duration


class RackSettings(Section):
    # False where Slurm's blocks are something other than NVLink domains.
    enabled: bool = True
    # Is read instead of asking the scheduler for domains.
    file: Path | None = None
    label: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9./_-]{0,316}$")] = "nvidia.com/gpu.clique"
    # Seconds for one question to the scheduler.
    timeout: Annotated[float, Field(gt=0, le=3600)] = 10
    # Partitions, QOS and priority classes whose batch jobs all write checkpoints, or are all used by a person.
    checkpointing: tuple[str, ...] = ()
    interactive: tuple[str, ...] = ()
    # For a job that does not state its own.
    checkpoint_interval: Duration = timedelta(hours=1)
    restart_time: Duration = timedelta(minutes=10)
