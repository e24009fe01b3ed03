"""The [advice] table of the configuration."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field

from gpu_attribution.blueprint.core.backend import Section
from gpu_attribution.blueprint.core.durations import Duration


class AdviceSettings(Section):
    # Of one job. None leaves it to the rules, so that nothing need be told to a remote engine.
    max_drain_nodes: Annotated[int, Field(ge=0)] | None = None
    # Of all of a cluster's jobs that ended within `window` of each other.
    max_recent_drains: Annotated[int, Field(ge=0)] = 16
    window: Duration = timedelta(hours=1)
