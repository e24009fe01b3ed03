"""Checks a diagnosis's drain advice against what has happened to the node since."""

import json
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.core.records import Filters, Record
from gpu_attribution.blueprint.features.advice.node_state import PAGE_WAIT_SECONDS, Present, cluster_nodes
from gpu_attribution.blueprint.fleet.reliability.availability import returns_to_service
from gpu_attribution.blueprint.fleet.suspects.records import RepairTimes
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.blueprint.store.nodes import count_drained_nodes, latest_drain_diagnosis
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.diagnosis import DRAIN, ESCALATE, Action, to_json
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.advice import commands
from gpu_attribution.rules.advice.repairs import SET_DOWN, SHARED_CAUSES, why_too_many

Status = Literal["drain", "out_of_service", "repaired", "returned", "escalate"]

# Slurm shows these flags in place of a reason. They clear by themselves, without a repair.
_TEMPORARY_REASONS = ("not responding", "maintenance", "maint", "reboot requested", "reboot issued")


@dataclass(frozen=True, kw_only=True)
class CurrentAdvice:
    """What to do now about a node that a diagnosis advised to drain."""

    node: str
    status: Status
    summary: str
    # None unless `status` is `drain`.
    command: str | None
    present: Present

    @property
    def is_past(self) -> bool:
        return self.status in ("repaired", "returned")


class _LaterEvents(NamedTuple):
    """What the store knows of the time after a job."""

    # When each node was last repaired, and when it last returned to service.
    repaired: dict[str, int]
    returned: dict[str, int]
    # How many of the cluster's nodes were to be drained at about the same time.
    recent_drains: int


def current_advice(
    database: Database | None, config: Config, diagnosis: Diagnosis, wait_seconds: float = PAGE_WAIT_SECONDS
) -> list[CurrentAdvice]:
    """Advice for each node that the diagnosis advises to drain, or escalates."""
    workload = diagnosis.workload
    actions = {each.node: each for each in diagnosis.actions if each.is_drain_or_escalation and each.node}
    if not actions:
        return []
    nodes = cluster_nodes(config, workload.scheduler, workload.cluster, wait_seconds)
    later = _read_later_events(database, config, diagnosis, list(actions)) if database else _LaterEvents({}, {}, 0)
    found = []
    for node, action in actions.items():
        present = nodes.state_of(node)
        status, summary = _decide_status(config, diagnosis, action, present, later)
        command = commands.safe_command(action, workload) if status == "drain" else None
        found.append(CurrentAdvice(node=node, status=status, summary=summary, command=command, present=present))
    return found


def as_json_with_advice(database: Database, config: Config, record: Record) -> dict[str, Any]:
    """A stored diagnosis as JSON, with its `current_advice`."""
    body = record.as_dict()
    advises = any(action["kind"] in (DRAIN, ESCALATE) for action in body["actions"])
    current = current_advice(database, config, record.diagnosis) if advises else []
    return body | {"current_advice": json.loads(to_json(current))}


def _decide_status(
    config: Config, diagnosis: Diagnosis, action: Action, present: Present, later: _LaterEvents
) -> tuple[Status, str]:
    node, limits = action.node or "", config.advice
    if present.out_of_service and _stays_out(present, diagnosis):
        return "out_of_service", f"{node} is already out of service; leave its reason as it is."
    if repaired := later.repaired.get(node):
        return "repaired", f"{node} was repaired on {_format_time(repaired)}; do not drain it for this fault."
    if (returned := later.returned.get(node)) or _was_resumed(node, diagnosis, present):
        when = f" on {_format_time(returned)}" if returned else ""
        return "returned", f"{node} was out of service, and came back{when}; ask what was done before draining it."
    if action.kind == ESCALATE:
        return "escalate", action.reason
    # The diagnosis may have been stored by an earlier release, or under a higher limit.
    if too_many := why_too_many(diagnosis, limits.max_drain_nodes):
        return "escalate", too_many
    if later.recent_drains > limits.max_recent_drains:
        window = duration(limits.window.total_seconds())
        many = f"{later.recent_drains:,} nodes were to be drained within {window} of this job"
        return "escalate", f"{many}, and the limit is {limits.max_recent_drains}: first {SHARED_CAUSES}."
    return "drain", f"Drain {node}" + (", or it may come back by itself." if present.out_of_service else ".")


def _stays_out(present: Present, diagnosis: Diagnosis) -> bool:
    """Whether the node stays out of service until someone resumes it."""
    if diagnosis.workload.scheduler in commands.KUBERNETES:
        return present.reason == "cordoned"
    return present.reason not in _TEMPORARY_REASONS


def _was_resumed(node: str, diagnosis: Diagnosis, present: Present) -> bool:
    """Whether a node that the diagnosis saw set down is in service now. It needs no sweep."""
    was_down = any(each.name in (SET_DOWN, "slurm-node-event") and node in each.nodes for each in diagnosis.symptoms)
    end = diagnosis.workload.end
    is_newer = bool(end and present.as_of and present.as_of > end)
    return was_down and is_newer and present.is_fresh and not present.out_of_service


def _read_later_events(database: Database, config: Config, diagnosis: Diagnosis, nodes: list[str]) -> _LaterEvents:
    workload, origin = diagnosis.workload, diagnosis.origin
    cluster, window = workload.cluster or "", config.advice.window.total_seconds()
    end = workload.end.timestamp() if workload.end else time.time()
    # For a node's own diagnosis, any repair after the fault counts. For a job, only a repair after its end does.
    after = int(origin.time.timestamp() if origin and origin.time and not workload.id else end)
    parts = [origin.port] if origin else []
    if origin and origin.gpu:
        parts += [origin.gpu.pci_address, origin.gpu.uuid]
    with database.reading() as connection:
        repair_log = RepairTimes(repairs.list_repairs(connection, after))
        recent_drains = count_drained_nodes(connection, cluster, end - window, end + window)
    repaired = {
        node: repair_log.last(cluster, node, *parts) if any(parts) else repair_log.last_of_any_part(cluster, node)
        for node in nodes
    }
    returns = returns_to_service(database, after, cluster, nodes)
    returned = {node: times[-1] for (_, node), times in returns.items() if times[-1] > after}
    return _LaterEvents(repaired, returned, recent_drains)


def _format_time(seconds: int) -> str:
    return f"{as_datetime(seconds):%Y-%m-%d %H:%M} UTC"


@dataclass(frozen=True, kw_only=True)
class NodeNow:
    """A node's present state, and the latest advice to drain it, as that advice stands now."""

    cluster: str | None
    present: Present
    # These describe the last job for which it was to be drained. All are None if there was none.
    advice: CurrentAdvice | None = None
    job_id: str | None = None
    job_end: datetime | None = None
    diagnosis_id: str | None = None


def node_now(database: Database, config: Config, node: str, cluster: str) -> NodeNow:
    """`cluster` is empty for jobs that name none."""
    latest = latest_drain_diagnosis(database, node, cluster)
    if latest and (record := Diagnoses(database).get(latest)):
        workload = record.diagnosis.workload
        advice = next((each for each in current_advice(database, config, record.diagnosis) if each.node == node), None)
        if advice:
            return NodeNow(
                cluster=cluster or None,
                present=advice.present,
                advice=advice,
                job_id=workload.id,
                job_end=workload.end,
                diagnosis_id=str(record.id),
            )
    search = DiagnosisSearch(database)
    last_jobs = search.records_of(search.page(Filters(node=node, cluster=cluster), 1))
    scheduler = last_jobs[0].diagnosis.workload.scheduler if last_jobs else None
    present = cluster_nodes(config, scheduler, cluster or None, PAGE_WAIT_SECONDS).state_of(node)
    return NodeNow(cluster=cluster or None, present=present)
