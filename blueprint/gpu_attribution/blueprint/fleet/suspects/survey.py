"""What to repair: weighs a period of the store, cluster by cluster."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, func, select

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import Period, as_datetime, parse_period
from gpu_attribution.blueprint.fleet.reliability.availability import returns_to_service
from gpu_attribution.blueprint.fleet.suspects import records
from gpu_attribution.blueprint.fleet.suspects.cabling import Cable, Cabling, read_cables
from gpu_attribution.blueprint.fleet.suspects.fabric import suspect_fabric_in
from gpu_attribution.blueprint.fleet.suspects.gpus import suspect_gpus_in
from gpu_attribution.blueprint.fleet.suspects.incidents import incidents_in
from gpu_attribution.blueprint.fleet.suspects.model import MAX_JOBS_SHOWN, Detection, Incident, JobShown, Shown, Survey
from gpu_attribution.blueprint.fleet.suspects.nodes import suspect_nodes_in
from gpu_attribution.blueprint.fleet.suspects.stored_links import weak_links_in
from gpu_attribution.blueprint.fleet.topology.cache import get_topology_cache
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import reading, repairs
from gpu_attribution.blueprint.store.nodes import unresolved_faults
from gpu_attribution.blueprint.store.tables import corrections
from gpu_attribution.engine import InputError
from gpu_attribution.engine.text import hostlist

MAX_INCIDENTS = 100

_LONGEST_KEPT, _QUICK = 60, 0.1


class _Kept(NamedTuple):
    survey: Survey
    made: float
    seconds: float
    # The settings, repairs and corrections that it was made with, and the last diagnosis.
    basis: object
    newest: int | None


_kept: WeakKeyDictionary[Database, dict[tuple[str | None, timedelta], _Kept]] = WeakKeyDictionary()
_one_at_a_time = threading.Lock()


def suspect_nodes(database: Database, config: Config, cluster: str | None) -> frozenset[str]:
    """The nodes to keep jobs off. With no cluster, those of all."""
    return frozenset(node for _, node in latest_survey(database, config, cluster, quick=0).excluded)


def latest_survey(
    database: Database, config: Config, cluster: str | None, length: timedelta | None = None, quick: float = _QUICK
) -> Survey:
    """The one that pages and sweeps share. It knows of every repair and correction, and if `quick`, of every job."""
    key = cluster, length or config.history.window
    with database.reading() as connection:
        basis = config.history, repairs.latest(connection), connection.scalar(select(func.max(corrections.c.id)))
        newest = reading.newest_diagnosis(connection)
    with _one_at_a_time:
        now = time.monotonic()
        fresh = _kept[database] = {
            name: each
            for name, each in _kept.get(database, {}).items()
            if each.basis == basis and now - each.made < _LONGEST_KEPT
        }
        if key not in fresh or (fresh[key].newest != newest and fresh[key].seconds < quick):
            began = time.thread_time()
            found = survey(database, config, parse_period(None, None, key[1]), cluster, patience=0.3)
            fresh[key] = _Kept(found, now, time.thread_time() - began, basis, newest)
        return fresh[key].survey


def survey(
    database: Database, config: Config, period: Period, cluster: str | None = None, patience: float | None = None
) -> Survey:
    """`patience` is how many seconds to wait for the scheduler to tell its racks."""
    return survey_with_racks(
        database, config, period, cluster, get_topology_cache(config).node_domains(patience=patience)
    )


def survey_with_racks(
    database: Database, config: Config, period: Period, cluster: str | None, racks: Mapping[str, str]
) -> Survey:
    found: list[Detection] = []
    incidents: list[tuple[Incident, list[int]]] = []
    notes: list[str] = []
    with database.reading() as connection:
        since = reading.first_day(connection, period.since, period.until, cluster, records.MAX_ROWS)
        if since > period.since:
            notes.append(f"So many jobs failed that only those since {as_datetime(since):%Y-%m-%d} were weighed.")
        clusters = list(records.load_records(connection, since, period.until, cluster))
        for own in clusters:
            cabling = Cabling(_cables(config.history.cabling_of(own.cluster), notes), list(own.nodes))
            if config.history.cabling_of(own.cluster) and not cabling.cables:
                notes.append(f"The cabling has no switch for any node of {own.cluster or 'the stored jobs'}.")
            suspects, together = analyse_cluster(own, racks, cabling, period.until - since)
            found += suspects
            incidents += together
        weak = list(weak_links_in(connection, config, period.until, cluster, racks, notes))
        counted = {_gpu_of(each) for each in weak if each.decided}
        found = [each for each in found if each.suspect.kind != "nvlink" or _gpu_of(each) not in counted] + weak
        incidents = sorted(incidents, key=lambda each: each[0].start, reverse=True)
        if len(incidents) > MAX_INCIDENTS:
            notes.append(f"The latest {MAX_INCIDENTS} of {len(incidents):,} incidents are listed.")
        shown = _with_jobs(connection, [each[:2] for each in found])
        shown_incidents = _with_jobs(connection, incidents[:MAX_INCIDENTS])
    ranked = sorted(zip(shown, found, strict=True), key=lambda each: (-each[0].last_time.timestamp(), each[0].name))
    result = Survey(
        since=as_datetime(since),
        until=as_datetime(period.until),
        cluster=cluster,
        nodes=sum(len(each.nodes) for each in clusters),
        failures=sum(len(each.failures) for each in clusters),
        suspects=tuple(suspect for suspect, each in ranked if each.decided),
        undecided=tuple(suspect for suspect, each in ranked if not each.decided),
        incidents=tuple(shown_incidents),
        exclude={},
        notes=tuple(dict.fromkeys(notes)),
    )
    names = sorted({name for name, _ in result.excluded})
    return replace(result, exclude={n: hostlist.fold([b for a, b in result.excluded if a == n]) for n in names})


def analyse_cluster(
    own: records.ClusterRecords, racks: Mapping[str, str], cabling: Cabling, seconds: int
) -> tuple[list[Detection], list[tuple[Incident, list[int]]]]:
    """What an incident explains is held against nothing, and what a port or a GPU explains not against a node."""
    incidents = list(incidents_in(own, racks, seconds))
    own = own.without({each for _, attempts in incidents for each in attempts})
    parts = [*suspect_fabric_in(own, cabling), *suspect_gpus_in(own)]
    nodes = suspect_nodes_in(own.without({attempt for each in parts for attempt in each.attempts}))
    return [*parts, *nodes], incidents


def _gpu_of(found: Detection) -> object:
    return found.suspect.cluster, found.suspect.nodes, found.suspect.gpu and found.suspect.gpu.pci_address


def _cables(path: Path | None, notes: list[str]) -> Sequence[Cable]:
    try:
        return read_cables(path) if path else ()
    except InputError as error:
        notes.append(f"{error}.")
        return ()


def _with_jobs(connection: Connection, found: Sequence[tuple[Shown, list[int]]]) -> list[Shown]:
    jobs = reading.jobs_by_id(connection, {each for _, own in found for each in sorted(set(own))[-MAX_JOBS_SHOWN:]})

    def shown(attempts: list[int]) -> tuple[JobShown, ...]:
        own = sorted((jobs[each] for each in set(attempts) if each in jobs), key=lambda job: (-job.time, job.id))
        return tuple(
            JobShown(
                job_id=job.job_id,
                attempt=job.number,
                diagnosis_id=str(job.diagnosis_id),
                time=as_datetime(job.time),
                user=job.user_name,
                cause=job.cause,
                node_count=job.node_count,
            )
            for job in own[:MAX_JOBS_SHOWN]
        )

    return [replace(each, jobs=shown(attempts), job_count=len(set(attempts))) for each, attempts in found]


_REMEMBERED_SECONDS = 7 * 86400


def find_nodes_to_avoid(database: Database, config: Config, cluster: str | None) -> frozenset[str]:
    """Suspects, and nodes blamed lately that have since been neither repaired nor used with success."""
    from gpu_attribution.blueprint.fleet.suspects.survey import suspect_nodes

    since = int(time.time()) - _REMEMBERED_SECONDS
    blamed = unresolved_faults(database, since, cluster)
    back = returns_to_service(database, since, cluster, {node for _, node in blamed}) if blamed else {}
    with database.reading() as connection:
        for repair in repairs.list_repairs(connection, since):
            back.setdefault((repair.cluster, repair.name), []).append(repair.time)
    unrepaired = (key[1] for key, fault in blamed.items() if max(back.get(key, ()), default=0) <= fault)
    return suspect_nodes(database, config, cluster).union(unrepaired)
