"""Makes the reliability report from the store."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.core.periods import Period, as_datetime
from gpu_attribution.blueprint.fleet.reliability.availability import OutageHistory
from gpu_attribution.blueprint.fleet.reliability.figures import (
    USUAL_SIZES,
    Assumptions,
    best_intervals,
    change_from,
    figures_of,
    hours,
)
from gpu_attribution.blueprint.fleet.reliability.model import Day, Group, Loss, Nodes, Report
from gpu_attribution.blueprint.fleet.reliability.sweep_gaps import completeness_of
from gpu_attribution.blueprint.store import totals
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.reliability.entries import CAUSE, SIZES
from gpu_attribution.blueprint.store.reliability.ledger import DailySums, Measures
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import listed, shorten

Dimension = Literal["cluster", "account", "partition", "gpu_model", "size"]
DIMENSIONS: tuple[Dimension, ...] = ("cluster", "account", "partition", "gpu_model", "size")
DEFAULT_DAYS = 30
_LONGEST = 3662 * DAY

_SIZE_NAMES = [*(f"{low + 1:,}-{high:,}" for low, high in zip((0, *SIZES), SIZES, strict=False)), f"over {SIZES[-1]:,}"]


def last_days(days: int = DEFAULT_DAYS) -> Period:
    """Today is the last of them."""
    now = int(time.time())
    return Period(now - now % DAY - (days - 1) * DAY, now + 1)


def known_clusters(database: Database) -> list[str]:
    """Those with a job or with node events; the empty name among them, for what has no cluster."""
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
    """Over whole UTC days. By default the last 30, or, if nothing is known of those, all that have node events."""
    asked = period or last_days()
    if asked.seconds > _LONGEST:
        raise WrongCall("the period should be ten years or less")
    if cluster is not None and cluster not in (known := known_clusters(database)):
        names = f", but {listed(known, 8)}" if any(known) else ""
        raise WrongCall(f"the store has no cluster {shorten(cluster, 80)!r}{names}")
    days = Period(asked.since - asked.since % DAY, asked.until + -asked.until % DAY)
    before = Period(max(0, days.since - days.seconds), days.since)
    so_far = Period(days.since, max(days.since + 1, min(days.until, int(time.time()))))
    record = OutageHistory.stored(database, before.since, cluster, config.fleet)
    extent = record.extent()

    others = _total(DailySums(database, cluster, with_gpus=False).by("size", days))
    sums = DailySums(database, cluster, with_gpus=True)
    daily = sums.by_day(days)
    if others and not daily:
        sums, others = DailySums(database, cluster, with_gpus=False), Counter()
        daily = sums.by_day(days)
    if period is None and not daily and extent and not record.during(days):
        whole = Period(max(extent.since, extent.until - _LONGEST + 1), extent.until + 1)
        return build_report(database, config, whole, cluster, by=by, sizes=sizes, stall_is_given=stall_is_given)

    assumptions = Assumptions.of(config.fleet)
    total, earlier = _total(daily), _total(sums.by("size", before))
    completeness = completeness_of(database, config, so_far, before, cluster)
    # A period that was not swept holds only the first days of jobs that outlived it, and would look flawless.
    if completeness.gaps_before and not earlier["jobs"]:
        earlier = Counter()

    def compared(dimension: str) -> tuple[dict[str, Measures], dict[str, Measures]]:
        return sums.by(dimension, days), sums.by(dimension, before) if earlier else {}

    return Report(
        since=as_datetime(days.since),
        until=as_datetime(so_far.until),
        previous_since=as_datetime(before.since),
        cluster=cluster,
        total=figures_of(total, assumptions),
        previous=figures_of(earlier, assumptions) if earlier else None,
        change=change_from(earlier, total),
        jobs_left_out=others["jobs"],
        by={name: _groups(name, *compared(name), assumptions) for name in by},
        losses=_losses(*compared(CAUSE), assumptions),
        best_intervals=best_intervals(total, sizes or USUAL_SIZES, assumptions, stall_is_given=stall_is_given),
        nodes=Nodes(
            total=record.during(days),
            previous=record.during(before),
            by_cluster={name: own for name in record.clusters if (own := record.during(days, name))},
            known_since=extent and as_datetime(extent.since),
            known_until=extent and as_datetime(extent.until),
        ),
        days=_days(daily, record.unavailability_by_day(days), assumptions),
        completeness=completeness,
        assumptions=assumptions,
    )


def _total(parts: dict[str, Measures] | dict[int, Measures]) -> Measures:
    return sum(parts.values(), Counter())


def _groups(
    name: Dimension, now: dict[str, Measures], before: dict[str, Measures], assumptions: Assumptions
) -> list[Group]:
    """Sizes from the smallest; the others from the most GPU-hours."""
    order = sorted(now) if name == "size" else sorted(now, key=lambda key: (-now[key]["gpu_seconds"], key))
    return [
        Group(
            name=(_SIZE_NAMES[int(key)] if key else None) if name == "size" else key or None,
            figures=figures_of(now[key], assumptions),
            previous=figures_of(before[key], assumptions) if key in before else None,
            change=change_from(before.get(key, Counter()), now[key]),
        )
        for key in order
    ]


def _losses(now: dict[str, Measures], before: dict[str, Measures], assumptions: Assumptions) -> list[Loss]:
    def lost(sums: Measures) -> float:
        return hours(sums["lost"] + assumptions.loss(sums))

    losses = [
        Loss(
            cause=cause,
            attempts=sums["jobs"],
            gpu_hours_lost=lost(sums),
            gpu_hours_assumed=hours(assumptions.loss(sums)),
            previous_gpu_hours_lost=lost(before.get(cause, Counter())),
            gpu_hours_held=hours(sums["held"]),
        )
        for cause, sums in now.items()
        if sums["jobs"] or lost(sums)
    ]
    return sorted(losses, key=lambda loss: (-loss.gpu_hours_lost, -loss.attempts, loss.cause))


def _days(daily: dict[int, Measures], unavailability: dict[int, float], assumptions: Assumptions) -> list[Day]:
    """Those of which anything is known."""
    figures = {day: figures_of(daily.get(day, Counter()), assumptions) for day in sorted({*daily, *unavailability})}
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
        for day, own in figures.items()
    ]
