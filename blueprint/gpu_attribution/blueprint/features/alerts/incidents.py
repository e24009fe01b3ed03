"""Decides whether a failure is part of an incident that a webhook knows of, or begins one."""

from collections.abc import Iterable, Mapping, Sequence

from gpu_attribution.blueprint.core.records import Record, key_of
from gpu_attribution.blueprint.core.settings.alerts import AlertSettings
from gpu_attribution.blueprint.features.alerts.content import Content, alert_content, alert_id
from gpu_attribution.blueprint.store.alerts import CAUSE, NODE, AffectedJob, AlertedJob, Incidents
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.text.wording import listed, natural_order
from gpu_attribution.rules.loading.causes import find_cause

STALL = "stall"

_OUT_OF_SERVICE = ("drain_node", "escalate")
_OPERATORS = ("hardware", "system_software")
_WITH_ITS_OWN_REASON = ("application", "scheduler")
# How far apart one fault's signs may lie: a collective times out after ten minutes, and Slurm misses a node after five.
_ONE_BLOW = 900


def suspects_of(diagnosis: Diagnosis) -> list[str]:
    """The nodes at fault, or those that an ambiguous verdict cannot choose between."""
    drained = (action.node for action in diagnosis.actions if action.kind in _OUT_OF_SERVICE and action.node)
    return sorted({*diagnosis.responsible_nodes, *drained}, key=natural_order)


def is_for_operators(diagnosis: Diagnosis, causes: Mapping[str, Cause]) -> bool:
    if diagnosis.cause == "ambiguous":
        rivals = [causes.get(each.cause) for each in diagnosis.alternatives]
        if rivals and all(each and each.sub_domain in _OPERATORS for each in rivals):
            return True
    return diagnosis.sub_domain in _OPERATORS or bool(suspects_of(diagnosis))


def as_affected_job(record: Record) -> AffectedJob:
    diagnosis, job = record.diagnosis, record.diagnosis.workload
    end = int(job.end.timestamp()) if job.end else record.created
    start = int(job.start.timestamp()) if job.start else end
    if not (diagnosis.origin and diagnosis.origin.time):
        return AffectedJob(*key_of(job), record.id, onset=end, well_until=start)
    onset = min(max(int(diagnosis.origin.time.timestamp()), start), end)
    return AffectedJob(*key_of(job), record.id, onset, well_until=max(start, onset - _ONE_BLOW))


class IncidentGrouper:
    """For one webhook, whose lock the caller holds. To take a failure twice changes nothing."""

    def __init__(self, settings: AlertSettings, causes: Mapping[str, Cause], incidents: Incidents) -> None:
        self._settings, self._causes, self._incidents = settings, causes, incidents

    def take(self, record: Record) -> None:
        casualty = as_affected_job(record)
        own = self._incidents.for_attempt(casualty.key)
        if nodes := suspects_of(record.diagnosis):
            self._of_nodes(record, casualty, nodes, own)
        elif not any(each.subject != STALL for each in own):
            self._of_no_node(record, casualty)

    def _of_nodes(self, record: Record, casualty: AffectedJob, nodes: list[str], own: list[AlertedJob]) -> None:
        told = {each.subject: each.alert_id for each in own}
        known = {node: alert for node in nodes if (alert := told.get(NODE + node) or self._open_on(node, casualty))}
        new, certain = [node for node in nodes if node not in known], record.diagnosis.responsible_nodes
        # A known fault on one candidate explains an ambiguous verdict.
        if new and (certain or not known):
            self._open(record, casualty, "node", [NODE + node for node in new], new)
        self._incidents.join({NODE + node: alert for node, alert in known.items()}, casualty)

    def _open_on(self, node: str, casualty: AffectedJob) -> int | None:
        quiet = int(self._settings.node_quiet.total_seconds())
        near = self._incidents.near(casualty, [NODE + node], quiet)
        ends = self._incidents.recovery_times(casualty.cluster, node, casualty.onset - quiet) if near else []

        def is_apart(other: AffectedJob) -> bool:
            earlier, later = sorted((casualty, other), key=lambda each: each.onset)
            return any(earlier.onset < end <= later.well_until for end in ends)

        return next((each.alert_id for each in near if not is_apart(each.job)), None)

    def _of_no_node(self, record: Record, casualty: AffectedJob) -> None:
        diagnosis, job = record.diagnosis, record.diagnosis.workload
        is_storage = find_cause(self._causes, diagnosis.cause).component == "storage"
        if diagnosis.sub_domain not in _WITH_ITS_OWN_REASON and not is_storage:
            # It died on a node that failed just then, and its own logs show only the effect.
            for each in self._incidents.near(casualty, [NODE + node for node in job.nodes], _ONE_BLOW):
                if each.job.onset >= casualty.started:
                    self._incidents.join({"beside " + each.subject: each.alert_id}, casualty)
                    return
        if is_for_operators(diagnosis, self._causes):
            kind, subject = "shared", CAUSE + diagnosis.cause
        else:
            # Its requeues, and the other tasks of a Slurm array, share an alert.
            family = casualty.job_id if "/" in casualty.job_id else casualty.job_id.partition("_")[0]
            kind, subject = "job", f"job {family}"
        if near := self._incidents.near(casualty, [subject], int(self._settings.shared_quiet.total_seconds())):
            self._incidents.join({subject: near[0].alert_id}, casualty)
        else:
            self._open(record, casualty, kind, [subject], [])

    def _open(self, record: Record, casualty: AffectedJob, kind: str, subjects: list[str], nodes: list[str]) -> None:
        title = _title(kind, record.diagnosis, nodes, self._causes)
        content = alert_content(alert_id(*casualty.key, *subjects), kind, title, nodes, record)
        self._incidents.open(content, subjects, casualty)


def rebuild_after_correction(content: Content, jobs: Iterable[Record], causes: Mapping[str, Cause]) -> Content | None:
    """An alert whose job was corrected before it went out, by the first of its jobs that still bears it out."""
    for record in jobs:
        kind, diagnosis = content["kind"], record.diagnosis
        nodes = [node for node in suspects_of(diagnosis) if node in content["nodes"]]
        if nodes if kind == "node" else diagnosis.cause == content["diagnosis"]["cause"]:
            anew = alert_content(content["id"], kind, _title(kind, diagnosis, nodes, causes), nodes, record)
            return anew | {"created_at": content["created_at"]}
    return None


def _title(kind: str, diagnosis: Diagnosis, nodes: Sequence[str], causes: Mapping[str, Cause]) -> str:
    title = cause.title if (cause := causes.get(diagnosis.cause)) else diagnosis.cause
    title = title[:1].upper() + title[1:]
    if kind == "node":
        return f"{title if diagnosis.responsible_nodes else 'Possible fault, not confirmed,'} on {listed(nodes)}"
    return f"Job {diagnosis.workload.id}: {title}" if kind == "job" else title
