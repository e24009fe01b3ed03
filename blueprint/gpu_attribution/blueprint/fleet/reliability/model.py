"""What the reliability report holds. docs/reference/reliability.md defines its figures."""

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
from gpu_attribution.blueprint.fleet.reliability.sweep_gaps import Completeness


@dataclass(frozen=True)
class Published:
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


@dataclass(frozen=True, kw_only=True)
class Group:
    # None for the jobs of which it is not known. A size is in GPUs.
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
    # All that the interrupted attempts held, saved or not.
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
    # From when to when the store has any node events.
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

    def ours(self, other: Published) -> Estimate | None:
        """The figure that counts what theirs does."""
        if other.counts == "node_faults":
            return self.nodes.total.faults_per_1000_node_days if self.nodes.total else None
        total = self.total
        return total.per_day_per_8000_gpus if other.counts == "all" else total.infrastructure_per_day_per_8000_gpus
