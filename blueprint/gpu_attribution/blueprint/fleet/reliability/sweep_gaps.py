"""The parts of a period that no sweep has covered, in which jobs are missing from every figure."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.durations import HOUR
from gpu_attribution.blueprint.core.periods import Period, as_datetime
from gpu_attribution.blueprint.schedulers.routing import cursor_name, swept_schedulers
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.sweeps import Cursor, Sweeps

# A sweep that runs every hour is not behind.
_USUAL_DELAY = 2 * HOUR


@dataclass(frozen=True)
class SweepGap:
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


def completeness_of(
    database: Database, config: Config, period: Period, before: Period, cluster: str | None
) -> Completeness:
    sweeps = Sweeps(database)
    cursors = {name: cursor for name, cursor in sweeps.cursors().items() if _may_cover(name, cluster)}
    # A change to the list of clusters leaves its old cursor behind.
    configured = {cursor_name(config, scheduler) for scheduler in swept_schedulers(config)}
    cursors = {name: cursor for name, cursor in cursors.items() if name in configured} or cursors
    not_diagnosed, provisional = sweeps.unsettled(period.since, period.until, cluster)
    return Completeness(
        gaps=list(_gaps(cursors, period)),
        gaps_before=any(_gaps(cursors, before)),
        not_diagnosed=not_diagnosed,
        provisional=provisional,
    )


def _may_cover(cursor: str, cluster: str | None) -> bool:
    scheduler, *clusters = cursor.split()
    return cluster is None or scheduler != "slurm" or not clusters or cluster in clusters


def _gaps(cursors: dict[str, Cursor], period: Period) -> Iterator[SweepGap]:
    if not cursors:
        yield SweepGap(None, as_datetime(period.since), as_datetime(period.until))
    for name, cursor in sorted(cursors.items()):
        if cursor.swept_from > period.since:
            yield SweepGap(name, as_datetime(period.since), as_datetime(min(cursor.swept_from, period.until)))
        if cursor.swept_until < period.until - _USUAL_DELAY:
            yield SweepGap(name, as_datetime(max(cursor.swept_until, period.since)), as_datetime(period.until))
