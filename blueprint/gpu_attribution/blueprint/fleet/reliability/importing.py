"""Takes a file of outages into the store, or only sums it up."""

import logging
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.core.periods import Period
from gpu_attribution.blueprint.core.settings.fleet import FleetSettings
from gpu_attribution.blueprint.fleet.reliability.availability import Availability, OutageHistory
from gpu_attribution.blueprint.fleet.reliability.outage_files import ImportOptions, read_events, watched_periods
from gpu_attribution.blueprint.fleet.reliability.report import known_clusters
from gpu_attribution.blueprint.schedulers.slurm.node_history import node_history
from gpu_attribution.blueprint.schedulers.slurm.scheduler import Slurm
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore, NodeStateEvent, WatchedPeriod
from gpu_attribution.engine import InputError
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import listed

# Where nothing is stored, any day will do for a trace's day 0.
_ANY_DAY = 946684800


@dataclass(frozen=True, kw_only=True)
class ImportResult:
    clusters: list[str]
    outages: int
    # None if nothing was stored.
    new: int | None
    # Those that began outside the period, and count as no fault in it.
    outside_period: int
    # False if the file counts days from a date that was not given.
    dated: bool
    availability: Availability | None


def import_file(
    path: Path, stated: ImportOptions, settings: FleetSettings, database: Database | None, *, replacing: bool = False
) -> ImportResult:
    """All of the file is stored, or nothing. Without a database, it is only summed up."""
    if stated.cluster and not stated.cluster.isprintable():
        raise WrongCall("--cluster: should be a name")
    store = database and NodeEventStore(database)
    known = store.watches() if store else []
    sizes = {watch.cluster: watch.nodes for watch in known if not (watch.guessed or (replacing and watch.imported))}
    day_zero = stated.day_zero or (None if store or stated.since or stated.until else _ANY_DAY)
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        events, opens = read_events(data, replace(stated, day_zero=day_zero))
        if database and stated.cluster is None and not (events and all(event.cluster for event in events)):
            stated = replace(stated, cluster=_only_cluster(database))
            events = [event._replace(cluster=event.cluster or stated.cluster or "") for event in events]
        watches = watched_periods(events, opens, stated, sizes | settings.nodes)
        if store and watches[0].until > time.time() + DAY:
            raise InputError("its period ends in the future; check its dates, or end it with --until")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    period = Period(watches[0].since, watches[0].until)
    return ImportResult(
        clusters=[watch.cluster for watch in watches],
        outages=len(events),
        new=store.add(events, watches, replace=replacing) if store else None,
        outside_period=sum(not period.since <= event.started <= period.until for event in events),
        dated=opens != _ANY_DAY or stated.day_zero is not None,
        availability=_summed(events, watches, settings),
    )


def _summed(events: list[NodeStateEvent], watches: list[WatchedPeriod], settings: FleetSettings) -> Availability | None:
    record = OutageHistory(events, watches, settings.model_copy(update={"nodes": {}}))
    return record.during(Period(watches[0].since, watches[0].until + 1))


def _only_cluster(database: Database) -> str:
    clusters = known_clusters(database)
    names = listed([each or "(none)" for each in clusters], 8)
    if len(clusters) > 1:
        raise WrongCall(f"say with --cluster whose nodes these are; the store has {names}")
    return clusters[0] if clusters else ""


log = logging.getLogger(__name__)


def import_slurm_node_events(database: Database, slurm: Slurm, looked_from: int, swept_from: int) -> None:
    """From where the last intake ended, or as far back as jobs were swept. A failure costs no job its diagnosis."""
    store = NodeEventStore(database)
    reached = {watch.cluster: watch.until for watch in store.watches() if not watch.imported}
    ends = [reached.get(cluster, swept_from) for cluster in slurm.clusters] or [
        max(reached.values(), default=swept_from)
    ]
    try:
        store.add(*node_history(slurm.commands, slurm.clusters, min(looked_from, *ends), int(time.time())))
    except BackendError as error:
        log.warning("node events were not read, and the next sweep will make up for it: %s", error)
