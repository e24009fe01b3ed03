"""What the reliability report holds. docs/reference/reliability.md defines its figures."""

from dataclasses import dataclass
from datetime import datetime

from gpu_attribution.blueprint.fleet.reliability.availability import Availability
from gpu_attribution.blueprint.fleet.reliability.figures import (
    Assumptions,
    Change,
    Figures,
)
from gpu_attribution.blueprint.fleet.reliability.intervals import BestInterval
from gpu_attribution.blueprint.fleet.reliability.published import PUBLISHED, Published
from gpu_attribution.blueprint.fleet.reliability.rates import Estimate
from gpu_attribution.blueprint.fleet.reliability.sweep_gaps import Completeness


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
