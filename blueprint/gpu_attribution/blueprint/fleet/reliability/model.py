"""The fields of the reliability report. docs/reference/reliability.md defines its figures."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from gpu_attribution.blueprint.fleet.reliability.availability import Availability
from gpu_attribution.blueprint.fleet.reliability.figures import (
    Assumptions,
    BestInterval,
    Change,
    Figures,
)
from gpu_attribution.blueprint.fleet.reliability.rates import Estimate


@dataclass(frozen=True)
class Published:
    """An interruption rate that another fleet has published."""

    name: str
    per_day_per_8000_gpus: float
    counts: Literal["all", "infrastructure", "node_faults"]
    source: str
    caveat: str


_KOKOLIS = "Kokolis et al., arXiv 2410.21680"
_EIGHT_GPUS = "per 1,000 node-days, on nodes of eight A100s"
PUBLISHED = (
    Published("Llama 3, H100", 3.8, "all", "arXiv 2407.21783, 3.3.4", "one mature job; assumes 16,384 GPUs throughout"),
    Published("Meta research cluster 1", 6.5, "infrastructure", _KOKOLIS, _EIGHT_GPUS),
    Published("Meta research cluster 2", 2.34, "infrastructure", _KOKOLIS, _EIGHT_GPUS),
    Published("Meta Prometheus, GB200", 11, "all", "a press report", "unverified; about 1,000 a year before, target 2"),
    Published("InfiniteHBD trace", 4.2, "node_faults", "computed from the trace", "per 1,000 node-days, idle or busy"),
)


@dataclass(frozen=True)
class SweepGap:
    """A part of the period that no sweep has covered. Its jobs are missing from every figure."""

    # The scheduler and its clusters; None if nothing was ever swept.
    sweep: str | None
    since: datetime
    until: datetime


@dataclass(frozen=True, kw_only=True)
class Completeness:
    gaps: list[SweepGap]
    # Whether the period before has gaps of its own.
    gaps_before: bool
    # Jobs that ended in the period and could not be diagnosed, and those whose diagnosis may still change.
    not_diagnosed: int
    provisional: int


@dataclass(frozen=True, kw_only=True)
class Group:
    # None for the jobs whose group is not known. A job size is named in GPUs.
    name: str | None
    figures: Figures
    previous: Figures | None
    change: Change | None


@dataclass(frozen=True, kw_only=True)
class Loss:
    cause: str
    attempts: int
    gpu_hours_lost: float
    gpu_hours_assumed: float
    previous_gpu_hours_lost: float
    # All the GPU-hours of the interrupted attempts, whether their work was saved or not.
    gpu_hours_held: float


@dataclass(frozen=True, kw_only=True)
class Day:
    time: datetime
    gpu_hours: float
    interruptions: int
    infrastructure_interruptions: int
    unknown_interruptions: int
    goodput: float | None
    unavailability: float | None


@dataclass(frozen=True, kw_only=True)
class Nodes:
    total: Availability | None
    previous: Availability | None
    by_cluster: dict[str, Availability]
    # The whole period for which the store has node events.
    known_since: datetime | None
    known_until: datetime | None


@dataclass(frozen=True, kw_only=True)
class Report:
    since: datetime
    until: datetime
    previous_since: datetime
    cluster: str | None
    total: Figures
    previous: Figures | None
    change: Change | None
    # Jobs with no GPU count are left out, unless no job has one.
    jobs_left_out: int
    by: dict[str, list[Group]]
    losses: list[Loss]
    best_intervals: list[BestInterval]
    nodes: Nodes
    days: list[Day]
    completeness: Completeness
    assumptions: Assumptions
    published: tuple[Published, ...] = PUBLISHED

    def comparable_rate(self, other: Published) -> Estimate | None:
        """This fleet's rate of the same kind of event as a published rate counts."""
        if other.counts == "node_faults":
            return self.nodes.total.faults_per_1000_node_days if self.nodes.total else None
        total = self.total
        return total.per_day_per_8000_gpus if other.counts == "all" else total.infrastructure_per_day_per_8000_gpus
