"""The [hook] table of the configuration."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field

from gpu_attribution.blueprint.core.backend import HttpBackend, Section
from gpu_attribution.blueprint.core.durations import Duration


class HookSettings(Section):
    # None: every partition.
    partitions: tuple[str, ...] = ()
    max_identical: Annotated[int, Field(ge=1)] = 3
    max_failures: Annotated[int, Field(ge=1)] = 20
    # How long an attempt must run to count as progress, if its log shows neither steps nor checkpoints.
    progress_after: Duration = timedelta(hours=1)
    time_limit: bool = False
    # How long after a job's end its nodes' logs have arrived.
    log_delay: Duration = timedelta(seconds=5)
    admin_comment: bool = True
    # The service that diagnoses and stores. None: this process does.
    server: HttpBackend | None = None
