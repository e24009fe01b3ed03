"""Looks for suspects in a simulated fleet, and compares them with what was planted."""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fleet_simulation import counters
from fleet_simulation.diagnoses import (
    CLUSTER,
    diagnosis_of,
    gpu_of,
    ibnetdiscover,
    name_of,
    partition_of,
    racks_of,
    switch_of,
)
from fleet_simulation.world import DAY, NODES_OF_A_LEAF, RAILS, World
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import Period
from gpu_attribution.blueprint.core.settings.fleet import HistorySettings
from gpu_attribution.blueprint.fleet.suspects import links
from gpu_attribution.blueprint.fleet.suspects.cabling import Cabling, read_cables
from gpu_attribution.blueprint.fleet.suspects.model import Suspect
from gpu_attribution.blueprint.fleet.suspects.records import ClusterRecords, GpuSlots, RepairTimes
from gpu_attribution.blueprint.fleet.suspects.survey import analyse_cluster, survey
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.history import links as stored_links
from gpu_attribution.blueprint.store.history import rows
from gpu_attribution.blueprint.store.history.links import READING_SECONDS, LinkCount, NvLink
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent, StoredFailure, Usage
from gpu_attribution.rules.loading.catalog import load_ruleset

OPENS = 20_000 * DAY
KINDS = ("node", "link", "port", "switch")

Names = dict[str, set[str]]


class Result(NamedTuple):
    found: Names
    incidents: list[str]


def planted(world: World) -> Names:
    return {
        "node": set(map(name_of, world.bad_nodes)),
        "link": {gpu_of(*link).uuid or "" for link in world.weak_links},
        "port": {f"{switch_of(node, rail)} {node % NODES_OF_A_LEAF + 1}" for node, rail in world.bad_ports},
        "switch": {switch_of(leaf * NODES_OF_A_LEAF, rail) for leaf, rail in world.bad_switches},
    }


def _names(suspects: list[Suspect]) -> Names:
    """A GPU stands for its node. A port is right only with its switch and its number."""
    found: Names = {kind: set() for kind in KINDS}
    for each in suspects:
        if each.kind in ("node", "gpu"):
            found["node"].update(each.nodes)
        elif each.kind == "nvlink":
            found["link"].add((each.gpu and each.gpu.uuid) or each.name)
        elif each.kind == "switch":
            found["switch"].add(each.name)
        else:
            found["port"].add(f"{each.switch} {each.switch_port}" if each.switch else each.name)
    return found


def _counts(world: World) -> list[LinkCount]:
    first = OPENS + world.plan.days * DAY - counters.READINGS * READING_SECONDS
    return [
        LinkCount(
            first + reading * READING_SECONDS,
            NvLink(CLUSTER, name_of(node), f"000{n}:01:00", f"GPU-{node:04}-{n}", ""),
            *amounts,
        )
        for reading, node, n, *amounts in counters.counts(world)
    ]


def through_the_store(world: World, database: Database, folder: Path) -> Result:
    store, counts = Diagnoses(database), _counts(world)
    for job in world.jobs:
        store.save(diagnosis_of(world, job, OPENS), load_ruleset().causes)
    for time in sorted({each.time for each in counts}):
        stored_links.save(database, time, world.plan.nodes * RAILS, [each for each in counts if each.time == time], ())
    (cabling := folder / "fabric.txt").write_text(ibnetdiscover(world))
    config = Config.model_construct(history=HistorySettings(cabling=cabling))
    found = survey(database, config, Period(OPENS, OPENS + world.plan.days * DAY), racks=racks_of(world))
    return Result(_names(list(found.suspects)), sorted(each.kind for each in found.incidents))


def in_memory(world: World) -> Result:
    """The same without the database, which takes twenty times as long as all the rest."""
    records, racks, counts = _records(world), racks_of(world), _counts(world)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "fabric.txt")).write_text(ibnetdiscover(world))
        cabling = Cabling(read_cables(path), list(records.nodes))
    found, incidents = analyse_cluster(records, racks, cabling, world.plan.days * DAY)
    times = sorted({each.time for each in counts})
    odd = links.find_noisy_links(
        [each for each in counts if each.time >= links.recent_readings(times)[0]], world.plan.nodes * RAILS
    )
    found += links.find_weak_links(
        odd, [each for each in counts if each.link in odd], times, racks, GpuSlots(()), RepairTimes(())
    )
    return Result(_names([each.suspect for each in found if each.decided]), sorted(each.kind for each, _ in incidents))


def _records(world: World) -> ClusterRecords:
    groups: defaultdict[tuple[str, str, str, int], list[int]] = defaultdict(list)
    of_nodes, failures, events = np.zeros((world.plan.nodes, 4)), [], []
    for number, job in enumerate(world.jobs, 1):
        seconds, user = job.end - job.start, job.user
        of_nodes[job.nodes] += (1, seconds, seconds * (job.size > 1), seconds)
        groups[user.name, user.account, partition_of(job), job.size].append(seconds)
        if job.ending.what in ("success", "bug"):
            continue
        diagnosis = diagnosis_of(world, job, OPENS)
        attempt = {"cluster": CLUSTER, "job_id": job.id, "started": OPENS + job.start, "time": OPENS + job.end}
        attempt |= {"user_name": user.name, "account": user.account, "partition_name": partition_of(job)}
        attempt |= {"state": "fail", "node_count": job.size}
        if failure := rows.failure_row(diagnosis, attempt, load_ruleset().causes):
            failures.append(StoredFailure(attempt_id=number, **failure))
        for row in rows.event_rows(diagnosis, attempt):
            row |= {"attempt_id": number, "repeats": row["count"]}
            events.append(StoredDeviceEvent._make(row[name] for name in StoredDeviceEvent._fields))
    uses: defaultdict[str, dict[str, Usage]] = defaultdict(dict)
    uses[rows.NODE] = {name_of(node): Usage(*sums) for node, sums in enumerate(of_nodes.tolist()) if sums[0]}
    for group, own in groups.items():
        for kind, name in rows.group_names(*group).items():
            jobs, total, _, node_seconds = uses[kind].get(name, Usage())
            uses[kind][name] = Usage(jobs + len(own), total + sum(own), 0, node_seconds + sum(own) * group[3])
    return ClusterRecords(CLUSTER, uses, failures, events, GpuSlots(()), RepairTimes(()), load_ruleset())
