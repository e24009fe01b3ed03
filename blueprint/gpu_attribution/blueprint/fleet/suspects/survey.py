"""Builds the survey of suspects and incidents for a period, and caches the latest one for pages and sweeps."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import DAY, Period, as_datetime, parse_period
from gpu_attribution.blueprint.fleet.reliability.availability import returns_to_service
from gpu_attribution.blueprint.fleet.suspects.cabling import Cabling, read_cables
from gpu_attribution.blueprint.fleet.suspects.fabric import find_fabric_suspects
from gpu_attribution.blueprint.fleet.suspects.gpus import find_suspect_gpus
from gpu_attribution.blueprint.fleet.suspects.incidents import find_incidents
from gpu_attribution.blueprint.fleet.suspects.links import load_weak_links
from gpu_attribution.blueprint.fleet.suspects.model import Detection, Incident, JobShown, Survey, Suspect
from gpu_attribution.blueprint.fleet.suspects.nodes import find_suspect_nodes
from gpu_attribution.blueprint.fleet.suspects.records import MAX_ROWS, ClusterRecords, load_records
from gpu_attribution.blueprint.fleet.topology.cache import get_topology_cache
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import reading, repairs
from gpu_attribution.blueprint.store.nodes import unresolved_faults
from gpu_attribution.engine import InputError
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text import hostlist
from gpu_attribution.rules.loading.catalog import load_ruleset_once

MAX_INCIDENTS = 100

_CACHE_SECONDS = 60
# A survey that takes less processor time than this is made again for every new diagnosis.
_CHEAP_SECONDS = 0.1
# How long a page waits for the scheduler to list its racks.
_RACK_WAIT_SECONDS = 0.3
# How long a node that a diagnosis blamed is avoided, unless it is repaired or runs a job successfully.
_AVOID_SECONDS = 7 * DAY
_NO_COUNTERS = "Less than a day of NVLink counters is known, so weak links show only in the logs of failed jobs; "
_WAIT_FOR_SWEEP = "the sweep reads them from Prometheus, once dcgm-exporter lists them."

_HasJobs = TypeVar("_HasJobs", Suspect, Incident)


class _CachedSurvey(NamedTuple):
    survey: Survey
    made_at: float
    cpu_seconds: float
    # The settings, repairs and corrections that it was made with.
    inputs: object
    newest_diagnosis: int | None


_cache: WeakKeyDictionary[Database, dict[tuple[str | None, timedelta], _CachedSurvey]] = WeakKeyDictionary()
_cache_lock = threading.Lock()


def find_nodes_to_avoid(database: Database, config: Config, cluster: str | None) -> frozenset[str]:
    """The nodes not to offer as spares or give to a job, even if the scheduler thinks them healthy.

    These are the suspects, and the recently blamed nodes that have neither been repaired nor run a job successfully.
    """
    since = int(time.time()) - _AVOID_SECONDS
    blamed_at = unresolved_faults(database, since, cluster)
    back_at = returns_to_service(database, since, cluster, {node for _, node in blamed_at}) if blamed_at else {}
    with database.reading() as connection:
        for repair in repairs.list_repairs(connection, since):
            back_at.setdefault((repair.cluster, repair.name), []).append(repair.time)
    unrepaired = {key for key, fault in blamed_at.items() if max(back_at.get(key, ()), default=0) <= fault}
    suspects = latest_survey(database, config, cluster, may_lag=True).excluded
    return frozenset(node for _, node in suspects | unrepaired)


def latest_survey(
    database: Database, config: Config, cluster: str | None, length: timedelta | None = None, may_lag: bool = False
) -> Survey:
    """A cached survey up to now. It reflects every repair and correction, but may lack the last minute's jobs.

    It has those jobs too if it is cheap to make, unless `may_lag` is set.
    """
    length = length or config.history.window
    with database.reading() as connection:
        newest_diagnosis, newest_correction = reading.newest_ids(connection)
        inputs = config.history, repairs.version(connection), newest_correction
    with _cache_lock:
        now = time.monotonic()
        valid = _cache[database] = {
            key: each
            for key, each in _cache.get(database, {}).items()
            if each.inputs == inputs and now - each.made_at < _CACHE_SECONDS
        }
        cached = valid.get((cluster, length))
        if cached and (may_lag or cached.newest_diagnosis == newest_diagnosis or cached.cpu_seconds >= _CHEAP_SECONDS):
            return cached.survey
        began = time.thread_time()
        found = survey(database, config, parse_period(None, None, length), cluster, _RACK_WAIT_SECONDS)
        valid[cluster, length] = _CachedSurvey(found, now, time.thread_time() - began, inputs, newest_diagnosis)
        return found


def survey(
    database: Database,
    config: Config,
    period: Period,
    cluster: str | None = None,
    wait_seconds: float | None = None,
    racks: Mapping[str, str] | None = None,
) -> Survey:
    """`racks` gives each node's rack. By default the scheduler is asked, and given `wait_seconds` to answer."""
    if racks is None:
        racks = get_topology_cache(config).node_domains(wait_seconds)
    ruleset = load_ruleset_once(*config.rules)
    detections: list[Detection] = []
    incidents: list[tuple[Incident, list[int]]] = []
    notes: list[str] = []
    with database.reading() as connection:
        since = reading.first_day(connection, period.since, period.until, cluster, MAX_ROWS)
        if since > period.since:
            notes.append(f"So many jobs failed that only those since {as_datetime(since):%Y-%m-%d} were compared.")
        clusters = list(load_records(connection, ruleset, since, period.until, cluster))
        for records in clusters:
            cabling = _load_cabling(config, records, notes)
            its_detections, its_incidents = analyse_cluster(records, racks, cabling, period.until - since)
            detections += its_detections
            incidents += its_incidents

        weak_links = load_weak_links(connection, period.until, cluster, racks)
        if weak_links is None:
            notes.append(_NO_COUNTERS + (_WAIT_FOR_SWEEP if config.prometheus else "configure [prometheus]."))
        else:
            # A link that both its counters and the logs point to is listed once, with its counters.
            by_counters = {each.place for each in weak_links if each.decided}
            detections = [each for each in detections if each.place not in by_counters] + weak_links

        detections.sort(key=lambda each: (-each.suspect.last_time.timestamp(), each.suspect.name))
        incidents.sort(key=lambda each: each[0].start, reverse=True)
        if len(incidents) > MAX_INCIDENTS:
            notes.append(f"The latest {MAX_INCIDENTS} of {len(incidents):,} incidents are listed.")
        result = Survey(
            since=as_datetime(since),
            until=as_datetime(period.until),
            cluster=cluster,
            nodes=sum(len(each.nodes) for each in clusters),
            failures=sum(len(each.failures) for each in clusters),
            suspects=_with_jobs(connection, [each[:2] for each in detections if each.decided]),
            undecided=_with_jobs(connection, [each[:2] for each in detections if not each.decided]),
            incidents=_with_jobs(connection, incidents[:MAX_INCIDENTS]),
            exclude={},
            notes=tuple(dict.fromkeys(notes)),
        )
    excluded = group_by(sorted(result.excluded), lambda pair: pair[0])
    return replace(result, exclude={name: hostlist.fold([node for _, node in excluded[name]]) for name in excluded})


def analyse_cluster(
    records: ClusterRecords, racks: Mapping[str, str], cabling: Cabling, seconds: int
) -> tuple[list[Detection], list[tuple[Incident, list[int]]]]:
    """Each failure is explained once: by an incident, or else by a port or a GPU, or else by a node."""
    incidents = list(find_incidents(records, racks, seconds))
    records = records.without({attempt for _, attempts in incidents for attempt in attempts})
    parts = [*find_fabric_suspects(records, cabling), *find_suspect_gpus(records)]
    nodes = find_suspect_nodes(records.without({attempt for each in parts for attempt in each.attempts}))
    return [*parts, *nodes], incidents


def _load_cabling(config: Config, records: ClusterRecords, notes: list[str]) -> Cabling:
    """A cabling file that is of no use gives an empty cabling, and adds to `notes`."""
    path = config.history.cabling_of(records.cluster)
    try:
        cables = read_cables(path) if path else ()
    except InputError as error:
        notes.append(f"{error}.")
        cables = ()
    cabling = Cabling(cables, list(records.nodes))
    if path and not cabling.cables:
        notes.append(f"The cabling has no switch for any node of {records.cluster or 'the stored jobs'}.")
    return cabling


def _with_jobs(connection: Connection, entries: Sequence[tuple[_HasJobs, list[int]]]) -> tuple[_HasJobs, ...]:
    """Fills in the latest jobs of each suspect or incident, from the ids of its attempts."""
    wanted = {attempt for _, attempts in entries for attempt in sorted(set(attempts))[-reading.MAX_JOBS_SHOWN :]}
    rows = reading.attempts_by_id(connection, wanted)
    completed = []
    for entry, attempts in entries:
        latest = sorted((rows[each] for each in set(attempts) if each in rows), key=lambda row: (-row.time, row.id))
        jobs = tuple(
            JobShown(
                job_id=row.job_id,
                attempt=row.number,
                diagnosis_id=str(row.diagnosis_id),
                time=as_datetime(row.time),
                user=row.user_name,
                cause=row.cause,
                node_count=row.node_count,
            )
            for row in latest[: reading.MAX_JOBS_SHOWN]
        )
        completed.append(replace(entry, jobs=jobs, job_count=len(set(attempts))))
    return tuple(completed)
