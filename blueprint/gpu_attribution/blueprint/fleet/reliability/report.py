"""Builds the reliability report from the store. docs/reference/reliability.md defines its figures."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Literal, get_args

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import DAY, DEFAULT_LENGTH, HOUR, Period, as_datetime
from gpu_attribution.blueprint.fleet.reliability import figures
from gpu_attribution.blueprint.fleet.reliability.availability import Availability, OutageHistory
from gpu_attribution.blueprint.fleet.reliability.figures import Assumptions, BestInterval, Change, Figures
from gpu_attribution.blueprint.fleet.reliability.rates import Estimate
from gpu_attribution.blueprint.schedulers.routing import cursor_name, swept_schedulers
from gpu_attribution.blueprint.store import totals
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.reliability.ledger import CAUSE, SIZES, DailySums, Measures
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore
from gpu_attribution.blueprint.store.sweeps import Cursor, Sweeps
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import listed, shorten

Dimension = Literal["cluster", "account", "partition", "gpu_model", "size"]
DIMENSIONS: tuple[Dimension, ...] = get_args(Dimension)
_MAX_PERIOD_SECONDS = 3662 * DAY
# A sweep that runs every hour lags by up to this much without leaving a gap.
_MAX_SWEEP_LAG_SECONDS = 2 * HOUR
_SIZE_NAMES = [*(f"{low + 1:,}-{high:,}" for low, high in pairwise((0, *SIZES))), f"over {SIZES[-1]:,}"]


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


def last_days(days: int = DEFAULT_LENGTH.days) -> Period:
    """The period of so many UTC days that ends with today."""
    now = int(time.time())
    return Period(now - now % DAY - (days - 1) * DAY, now + 1)


def known_clusters(database: Database) -> list[str]:
    """The clusters that have jobs or node events. Records without a cluster are under the empty name."""
    return sorted({*totals.clusters(database), *(watch.cluster for watch in NodeEventStore(database).watches())})


def build_report(
    database: Database,
    config: Config,
    period: Period | None = None,
    cluster: str | None = None,
    *,
    by: Sequence[Dimension] = DIMENSIONS,
    sizes: Sequence[int] = (),
    stall_is_given: bool = False,
) -> Report:
    """Covers whole UTC days: by default the last 30, or every day with node events if the last 30 have no data."""
    asked = period or last_days()
    if asked.seconds > _MAX_PERIOD_SECONDS:
        raise WrongCall("the period should be ten years or less")
    if cluster is not None and cluster not in (known := known_clusters(database)):
        names = f", but {listed(known, 8)}" if any(known) else ""
        raise WrongCall(f"the store has no cluster {shorten(cluster, 80)!r}{names}")
    days = Period(asked.since - asked.since % DAY, asked.until + -asked.until % DAY)
    before = Period(max(0, days.since - days.seconds), days.since)
    so_far = Period(days.since, max(days.since + 1, min(days.until, int(time.time()))))
    outages = OutageHistory.load(database, before.since, cluster, config.fleet)
    watched = outages.known_period()

    # Jobs without a GPU count are left out, unless no job has one.
    left_out = _total(DailySums(database, cluster, with_gpus=False).by("size", days))
    sums = DailySums(database, cluster, with_gpus=True)
    daily = sums.by_day(days)
    if left_out and not daily:
        sums, left_out = DailySums(database, cluster, with_gpus=False), Counter()
        daily = sums.by_day(days)
    if period is None and not daily and watched and not outages.availability(days):
        all_days = Period(max(watched.since, watched.until - _MAX_PERIOD_SECONDS + 1), watched.until + 1)
        return build_report(database, config, all_days, cluster, by=by, sizes=sizes, stall_is_given=stall_is_given)

    assumptions = Assumptions(
        checkpoint_interval_seconds=config.fleet.checkpoint_interval.total_seconds(),
        checkpoint_stall_seconds=config.fleet.checkpoint_stall.total_seconds(),
        restart_seconds=config.fleet.restart_time.total_seconds(),
    )
    total, earlier = _total(daily), _total(sums.by("size", before))
    completeness = _completeness(database, config, so_far, before, cluster)
    # A period that was not swept holds only the first days of jobs that ended later, so it would look flawless.
    if completeness.gaps_before and not earlier["jobs"]:
        earlier = Counter()

    def both_periods(dimension: str) -> tuple[dict[str, Measures], dict[str, Measures]]:
        return sums.by(dimension, days), sums.by(dimension, before) if earlier else {}

    return Report(
        since=as_datetime(days.since),
        until=as_datetime(so_far.until),
        previous_since=as_datetime(before.since),
        cluster=cluster,
        total=figures.compute_figures(total, assumptions),
        previous=figures.compute_figures(earlier, assumptions) if earlier else None,
        change=figures.compare_rates(earlier, total),
        jobs_left_out=left_out["jobs"],
        by={name: _groups(name, *both_periods(name), assumptions) for name in by},
        losses=_losses(*both_periods(CAUSE), assumptions),
        best_intervals=figures.best_intervals(total, sizes, assumptions, stall_is_given=stall_is_given),
        nodes=Nodes(
            total=outages.availability(days),
            previous=outages.availability(before),
            by_cluster={name: own for name in outages.clusters if (own := outages.availability(days, name))},
            known_since=watched and as_datetime(watched.since),
            known_until=watched and as_datetime(watched.until),
        ),
        days=_days(daily, outages.unavailability_by_day(days), assumptions),
        completeness=completeness,
        assumptions=assumptions,
    )


def _total(parts: dict[str, Measures] | dict[int, Measures]) -> Measures:
    return sum(parts.values(), Counter())


def _groups(
    dimension: Dimension, now: dict[str, Measures], before: dict[str, Measures], assumptions: Assumptions
) -> list[Group]:
    """Job sizes are listed from the smallest, and other groups from the one with most GPU-hours."""
    order = sorted(now) if dimension == "size" else sorted(now, key=lambda key: (-now[key]["gpu_seconds"], key))
    return [
        Group(
            name=_SIZE_NAMES[int(key)] if key and dimension == "size" else key or None,
            figures=figures.compute_figures(now[key], assumptions),
            previous=figures.compute_figures(before[key], assumptions) if key in before else None,
            change=figures.compare_rates(before.get(key, Counter()), now[key]),
        )
        for key in order
    ]


def _losses(now: dict[str, Measures], before: dict[str, Measures], assumptions: Assumptions) -> list[Loss]:
    def hours_lost(sums: Measures) -> float:
        return figures.to_hours(sums["lost"] + assumptions.assumed_loss(sums))

    losses = [
        Loss(
            cause=cause,
            attempts=sums["jobs"],
            gpu_hours_lost=hours_lost(sums),
            gpu_hours_assumed=figures.to_hours(assumptions.assumed_loss(sums)),
            previous_gpu_hours_lost=hours_lost(before.get(cause, Counter())),
            gpu_hours_held=figures.to_hours(sums["held"]),
        )
        for cause, sums in now.items()
        if sums["jobs"] or hours_lost(sums)
    ]
    return sorted(losses, key=lambda loss: (-loss.gpu_hours_lost, -loss.attempts, loss.cause))


def _days(daily: dict[int, Measures], unavailability: dict[int, float], assumptions: Assumptions) -> list[Day]:
    """Leaves out the days with neither jobs nor node events."""
    days = sorted({*daily, *unavailability})
    by_day = {day: figures.compute_figures(daily.get(day, Counter()), assumptions) for day in days}
    return [
        Day(
            time=as_datetime(day),
            gpu_hours=own.gpu_hours,
            interruptions=own.interruptions,
            infrastructure_interruptions=own.infrastructure_interruptions,
            unknown_interruptions=own.unknown_interruptions,
            goodput=own.goodput,
            unavailability=unavailability.get(day),
        )
        for day, own in by_day.items()
    ]


def _completeness(
    database: Database, config: Config, period: Period, before: Period, cluster: str | None
) -> Completeness:
    sweeps = Sweeps(database)
    cursors = {name: cursor for name, cursor in sweeps.cursors().items() if _may_cover(name, cluster)}
    # A change to the list of clusters leaves the old cursor behind, so the configured cursors are preferred.
    configured = {cursor_name(config, scheduler) for scheduler in swept_schedulers(config)}
    cursors = {name: cursor for name, cursor in cursors.items() if name in configured} or cursors
    not_diagnosed, provisional = sweeps.unsettled(period.since, period.until, cluster)
    return Completeness(
        gaps=list(_sweep_gaps(cursors, period)),
        gaps_before=any(_sweep_gaps(cursors, before)),
        not_diagnosed=not_diagnosed,
        provisional=provisional,
    )


def _may_cover(cursor: str, cluster: str | None) -> bool:
    scheduler, *clusters = cursor.split()
    return cluster is None or scheduler != "slurm" or not clusters or cluster in clusters


def _sweep_gaps(cursors: dict[str, Cursor], period: Period) -> Iterator[SweepGap]:
    if not cursors:
        yield SweepGap(None, as_datetime(period.since), as_datetime(period.until))
    for name, cursor in sorted(cursors.items()):
        if cursor.swept_from > period.since:
            yield SweepGap(name, as_datetime(period.since), as_datetime(min(cursor.swept_from, period.until)))
        if cursor.swept_until < period.until - _MAX_SWEEP_LAG_SECONDS:
            yield SweepGap(name, as_datetime(max(cursor.swept_until, period.since)), as_datetime(period.until))
