"""The [history] table of the configuration."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

from pydantic import Field

from gpu_attribution.blueprint.core.backend import Section
from gpu_attribution.blueprint.core.durations import Duration


class HistorySettings(Section):
    # How far back suspects are looked for, and a diagnosis looks.
    window: Annotated[Duration, Field(ge=timedelta(days=1), le=timedelta(days=366))] = timedelta(days=30)
    # Whether a diagnosis is held against the history of its GPUs and nodes.
    cite: bool = True
    # Whether the sweep reads the fleet's NVLink counters from Prometheus.
    link_counters: bool = True
    # `ibnetdiscover` output or CSV: one file, or one for each cluster.
    cabling: Path | dict[str, Path] | None = None

    def cabling_of(self, cluster: str) -> Path | None:
        return self.cabling.get(cluster) if isinstance(self.cabling, dict) else self.cabling
