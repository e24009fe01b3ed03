"""Holds a diagnosis's drain advice against what has happened since. The diagnosis itself never changes."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.core.records import Filters, Record
from gpu_attribution.blueprint.features.advice.node_state import PAGE_WAIT_SECONDS, Present, cluster_nodes
from gpu_attribution.blueprint.fleet.reliability.availability import returns_to_service
from gpu_attribution.blueprint.fleet.suspects.identity import RepairTimes
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.blueprint.store.nodes import count_drained_nodes, latest_drain_diagnosis
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.diagnosis import Action, to_json
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.advice import commands
from gpu_attribution.rules.advice.repairs import SET_DOWN, SHARED_CAUSES, why_too_many

Status = Literal["drain", "out_of_service", "repaired", "returned", "escalate"]

_KINDS = ("drain_node", "escalate")
# What stands for a reason where Slurm has only a flag, which goes by itself.
_PASSING = ("not responding", "maintenance", "maint", "reboot requested", "reboot issued")


@dataclass(frozen=True, kw_only=True)
class CurrentAdvice:
    node: str
    status: Status
    summary: str
    # Only with `drain`.
    command: str | None
    present: Present

    @property
    def is_past(self) -> bool:
        return self.status in ("repaired", "returned")


class _Since(NamedTuple):
    """What the store knows of the time after a job."""

    repaired: dict[str, int]
    returned: dict[str, int]
    advised_together: int


def current_advice(
    database: Database | None, config: Config, diagnosis: Diagnosis, patience: float = PAGE_WAIT_SECONDS
) -> list[CurrentAdvice]:
    """One for each node that is to be drained, or was too many to be."""
    workload = diagnosis.workload
    actions = {each.node: each for each in diagnosis.actions if each.kind in _KINDS and each.node}
    if not actions:
        return []
    roster = cluster_nodes(config, workload.scheduler, workload.cluster, patience)
    since = _since(database, config, diagnosis, list(actions)) if database else _Since({}, {}, 0)
    found = []
    for node, action in actions.items():
        present = roster.of(node)
        status, summary = _judged(config, diagnosis, action, present, since)
        command = commands.safe_command(action, workload) if status == "drain" else None
        found.append(CurrentAdvice(node=node, status=status, summary=summary, command=command, present=present))
    return found


def as_json_with_advice(database: Database, config: Config, records: Iterable[Record]) -> list[dict[str, Any]]:
    """Stored diagnoses as JSON, each with its `current_advice`."""
    bodies = []
    for record in records:
        body = record.as_dict()
        advises = any(action["kind"] in _KINDS for action in body["actions"])
        current = current_advice(database, config, record.diagnosis) if advises else []
        bodies.append(body | {"current_advice": json.loads(to_json(current))})
    return bodies


def _judged(
    config: Config, diagnosis: Diagnosis, action: Action, present: Present, since: _Since
) -> tuple[Status, str]:
    node, limits = action.node or "", config.advice
    if present.out_of_service and _stays_out(present, diagnosis):
        return "out_of_service", f"{node} is already out of service; leave its reason as it is."
    if repaired := since.repaired.get(node):
        return "repaired", f"{node} was repaired on {_stamp(repaired)}; do not drain it for this fault."
    if (returned := since.returned.get(node)) or _was_resumed(node, diagnosis, present):
        when = f" on {_stamp(returned)}" if returned else ""
        return "returned", f"{node} was out of service, and came back{when}; ask what was done before draining it."
    if action.kind == "escalate":
        return "escalate", action.reason
    # Stored by an earlier release, or under a higher limit.
    if too_many := why_too_many(diagnosis, limits.max_drain_nodes):
        return "escalate", too_many
    if since.advised_together > limits.max_recent_drains:
        window = duration(limits.window.total_seconds())
        many = f"{since.advised_together:,} nodes were to be drained within {window} of this job"
        return "escalate", f"{many}, and the limit is {limits.max_recent_drains}: first {SHARED_CAUSES}."
    return "drain", f"Drain {node}" + (", or it may come back by itself." if present.out_of_service else ".")


def _stays_out(present: Present, diagnosis: Diagnosis) -> bool:
    if diagnosis.workload.scheduler in commands.KUBERNETES:
        return present.reason == "cordoned"
    return present.reason not in _PASSING


def _was_resumed(node: str, diagnosis: Diagnosis, present: Present) -> bool:
    """Known without a sweep, if the diagnosis itself saw the node set down."""
    was_down = any(each.name in (SET_DOWN, "slurm-node-event") and node in each.nodes for each in diagnosis.symptoms)
    end = diagnosis.workload.end
    is_newer = bool(end and present.as_of and present.as_of > end)
    return was_down and is_newer and present.is_fresh and not present.out_of_service


def _since(database: Database, config: Config, diagnosis: Diagnosis, nodes: list[str]) -> _Since:
    workload, origin = diagnosis.workload, diagnosis.origin
    cluster, window = workload.cluster or "", config.advice.window.total_seconds()
    end = workload.end.timestamp() if workload.end else time.time()
    # A repair during a node's window counts; during a job, only its end says for sure that the fault is past.
    after = int(origin.time.timestamp() if origin and origin.time and not workload.id else end)
    parts = [origin.port, *((origin.gpu.pci_address, origin.gpu.uuid) if origin.gpu else ())] if origin else []
    with database.reading() as connection:
        mended = RepairTimes(repairs.list_repairs(connection, after))
        together = count_drained_nodes(connection, cluster, end - window, end + window)
    repaired = {
        node: mended.last(cluster, node, *parts) if any(parts) else mended.last_of_any_part(cluster, node)
        for node in nodes
    }
    returns = returns_to_service(database, after, cluster, nodes)
    return _Since(repaired, {node: own[-1] for (_, node), own in returns.items() if own[-1] > after}, together)


def _stamp(seconds: int) -> str:
    return f"{as_datetime(seconds):%Y-%m-%d %H:%M} UTC"


@dataclass(frozen=True, kw_only=True)
class NodeNow:
    cluster: str | None
    present: Present
    # Of the last job for which it was to be drained; all None if there was none.
    advice: CurrentAdvice | None = None
    job_id: str | None = None
    job_end: datetime | None = None
    diagnosis_id: str | None = None


def nodes_now(database: Database, config: Config, nodes: Iterable[tuple[str, str]]) -> dict[tuple[str, str], NodeNow]:
    """By cluster and node. A cluster is as the store has it: empty for jobs that name none."""
    return {(cluster, node): _node_now(database, config, node, cluster) for cluster, node in nodes}


def _node_now(database: Database, config: Config, node: str, cluster: str) -> NodeNow:
    with database.reading() as connection:
        latest = latest_drain_diagnosis(connection, node, cluster)
    if latest and (record := Diagnoses(database).get(latest)):
        workload = record.diagnosis.workload
        for each in (each for each in current_advice(database, config, record.diagnosis) if each.node == node):
            return NodeNow(
                cluster=cluster or None,
                present=each.present,
                advice=each,
                job_id=workload.id,
                job_end=workload.end,
                diagnosis_id=str(record.id),
            )
    search = DiagnosisSearch(database)
    last_jobs = search.records_of(search.page(Filters(node=node, cluster=cluster), 1))
    scheduler = last_jobs[0].diagnosis.workload.scheduler if last_jobs else None
    return NodeNow(
        cluster=cluster or None, present=cluster_nodes(config, scheduler, cluster or None, PAGE_WAIT_SECONDS).of(node)
    )
