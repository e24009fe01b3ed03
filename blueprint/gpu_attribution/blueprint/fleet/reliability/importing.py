"""Brings node outages into the store, from a file or from Slurm's accounting."""

import contextlib
import logging
import sys
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.periods import DAY, Period
from gpu_attribution.blueprint.core.settings.fleet import FleetSettings
from gpu_attribution.blueprint.evidence.sacct import read_time
from gpu_attribution.blueprint.fleet.reliability import outage_files
from gpu_attribution.blueprint.fleet.reliability.availability import Availability, OutageHistory
from gpu_attribution.blueprint.fleet.reliability.outage_files import ImportOptions
from gpu_attribution.blueprint.fleet.reliability.report import known_clusters
from gpu_attribution.blueprint.schedulers.slurm.commands import format_time_argument
from gpu_attribution.blueprint.schedulers.slurm.scheduler import Slurm
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.reliability.ledger import as_label
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore, NodeStateEvent, WatchedPeriod
from gpu_attribution.engine import InputError
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.wording import listed

log = logging.getLogger(__name__)

# A dry run stores nothing, so any date will do for day 0 of a trace. This one is 2000-01-01.
_ARBITRARY_DAY_ZERO = 946684800
_EVENT_FIELDS = ("Cluster", "NodeName", "ClusterNodes", "TimeStart", "TimeEnd", "State", "Reason")


@dataclass(frozen=True, kw_only=True)
class ImportResult:
    clusters: list[str]
    outages: int
    # None if nothing was stored.
    new: int | None
    # The outages that began outside the period. They do not count as faults in it.
    outside_period: int
    # False if the file counts days from a date that was not given.
    dated: bool
    availability: Availability | None


def import_file(
    path: Path, options: ImportOptions, settings: FleetSettings, database: Database | None, *, replacing: bool = False
) -> ImportResult:
    """Stores all of the file or none of it. Without a database, the file is only summarised."""
    if options.cluster and not options.cluster.isprintable():
        raise WrongCall("--cluster: should be a name")
    store = database and NodeEventStore(database)
    known = store.watches() if store else []
    sizes = {watch.cluster: watch.nodes for watch in known if not (watch.guessed or (replacing and watch.imported))}
    fallback_day_zero = None if store or options.since or options.until else _ARBITRARY_DAY_ZERO
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        events, day_zero = outage_files.read_events(
            data, replace(options, day_zero=options.day_zero or fallback_day_zero)
        )
        if database and options.cluster is None and not (events and all(event.cluster for event in events)):
            cluster = _only_cluster(database)
            options = replace(options, cluster=cluster)
            events = [event._replace(cluster=event.cluster or cluster) for event in events]
        watches = outage_files.watched_periods(events, day_zero, options, sizes | settings.nodes)
        since, until = watches[0].since, watches[0].until
        if store and until > time.time() + DAY:
            raise InputError("its period ends in the future; check its dates, or end it with --until")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    # The configured sizes are already in `watches`, where --nodes outranks them.
    history = OutageHistory(events, watches, settings.model_copy(update={"nodes": {}}))
    return ImportResult(
        clusters=[watch.cluster for watch in watches],
        outages=len(events),
        new=store.add(events, watches, replace=replacing) if store else None,
        outside_period=sum(not since <= event.started <= until for event in events),
        dated=day_zero != _ARBITRARY_DAY_ZERO or options.day_zero is not None,
        availability=history.availability(Period(since, until + 1)),
    )


def _only_cluster(database: Database) -> str:
    clusters = known_clusters(database)
    if len(clusters) > 1:
        names = listed([each or "(none)" for each in clusters], 8)
        raise WrongCall(f"say with --cluster whose nodes these are; the store has {names}")
    return clusters[0] if clusters else ""


def import_slurm_node_events(database: Database, slurm: Slurm, looked_from: int, swept_from: int) -> None:
    """Reads on from where the last import ended, or as far back as jobs were swept. A failure is only logged."""
    store = NodeEventStore(database)
    read_until = {watch.cluster: watch.until for watch in store.watches() if not watch.imported}
    if slurm.clusters:
        resume_at = min(read_until.get(cluster, swept_from) for cluster in slurm.clusters)
    else:
        resume_at = max(read_until.values(), default=swept_from)
    try:
        store.add(*_node_history(slurm, min(looked_from, resume_at), int(time.time())))
    except BackendError as error:
        log.warning("node events were not read, and the next sweep will make up for it: %s", error)


def _node_history(slurm: Slurm, since: int, until: int) -> tuple[list[NodeStateEvent], list[WatchedPeriod]]:
    """The outages that overlap a period, and each cluster's size. Slurm records the size as events without a node."""
    start, end = (format_time_argument(datetime.fromtimestamp(time, UTC)) for time in (since, until + 1))
    named = [f"clusters={','.join(slurm.clusters)}"] if slurm.clusters else []
    rows = slurm.commands.show_events(_EVENT_FIELDS, *named, f"start={start}", f"end={end}")
    events, watches = [], []
    for cluster, node, members, start, end, state, reason in rows:
        began, ended = _timestamp(start), _timestamp(end)
        if began and node and outage_files.is_outage(state, reason):
            ended = ended and max(began, ended)
            events.append(NodeStateEvent(cluster, node, began, False, ended, state, as_label(reason)))
        elif began and not node:
            opens, closes = max(began, since), min(ended or until, until)
            if opens < closes:
                with contextlib.suppress(InputError):  # a cluster lists no nodes while its controller is down
                    watches.append(WatchedPeriod(cluster, False, opens, closes, len(hostlist.expand(members))))
    return events, sorted(watches)


def _timestamp(text: str) -> int | None:
    time = read_time(text, UTC)
    return int(time.timestamp()) if time else None
