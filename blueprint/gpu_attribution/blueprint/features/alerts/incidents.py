"""Groups failures into incidents. A failure joins a known incident, or opens a new one."""

from collections.abc import Iterable, Mapping, Sequence

from gpu_attribution.blueprint.core.corrections import Verdict
from gpu_attribution.blueprint.core.records import Record, key_of
from gpu_attribution.blueprint.core.settings.alerts import AlertSettings
from gpu_attribution.blueprint.features.alerts.content import Content, alert_content, alert_id
from gpu_attribution.blueprint.store.alerts import CAUSE, NODE, AffectedJob, Incidents
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.text.wording import listed, natural_order
from gpu_attribution.rules.loading.causes import find_cause

STALL = "stall"

# The sub-domains that operators must fix, and those in which a job fails by itself.
_OPERATOR_DOMAINS = ("hardware", "system_software")
_JOB_DOMAINS = ("application", "scheduler")
# How far apart one fault's symptoms can be. A collective times out after ten minutes; Slurm misses a node after five.
_SAME_FAULT_SECONDS = 900


def blamed_nodes(diagnosis: Diagnosis) -> list[str]:
    """The nodes at fault, or those that an ambiguous verdict cannot choose between."""
    return sorted(Verdict.of(diagnosis).blamed_nodes, key=natural_order)


def is_for_operators(diagnosis: Diagnosis, causes: Mapping[str, Cause]) -> bool:
    if diagnosis.cause == "ambiguous":
        alternatives = [causes.get(each.cause) for each in diagnosis.alternatives]
        if alternatives and all(each and each.sub_domain in _OPERATOR_DOMAINS for each in alternatives):
            return True
    return diagnosis.sub_domain in _OPERATOR_DOMAINS or bool(blamed_nodes(diagnosis))


def as_affected_job(record: Record) -> AffectedJob:
    diagnosis, job = record.diagnosis, record.diagnosis.workload
    end = int(job.end.timestamp()) if job.end else record.created
    start = int(job.start.timestamp()) if job.start else end
    if not (diagnosis.origin and diagnosis.origin.time):
        return AffectedJob(*key_of(job), record.id, onset=end, well_until=start)
    onset = min(max(int(diagnosis.origin.time.timestamp()), start), end)
    return AffectedJob(*key_of(job), record.id, onset, well_until=max(start, onset - _SAME_FAULT_SECONDS))


class IncidentGrouper:
    """Groups one webhook's failures, under its lock. Adding one twice changes nothing."""

    def __init__(self, settings: AlertSettings, causes: Mapping[str, Cause], incidents: Incidents) -> None:
        self._settings, self._causes, self._incidents = settings, causes, incidents

    def add(self, record: Record) -> None:
        job = as_affected_job(record)
        alerted = self._incidents.for_attempt(job.key)
        if nodes := blamed_nodes(record.diagnosis):
            self._add_node_fault(record, job, nodes, alerted)
        elif all(subject == STALL for subject in alerted):
            self._add_other_failure(record, job)

    def _add_node_fault(self, record: Record, job: AffectedJob, nodes: list[str], alerted: dict[str, int]) -> None:
        known = {}
        for node in nodes:
            if alert := alerted.get(NODE + node) or self._find_open_incident(node, job):
                known[NODE + node] = alert
        new_nodes = [node for node in nodes if NODE + node not in known]
        # A known fault on one candidate explains an ambiguous verdict, so none is alerted.
        if new_nodes and (record.diagnosis.responsible_nodes or not known):
            self._open(record, job, "node", [NODE + node for node in new_nodes], new_nodes)
        self._incidents.join(known, job)

    def _find_open_incident(self, node: str, job: AffectedJob) -> int | None:
        """The alert for this node at about the same time, unless it recovered in between."""
        quiet = int(self._settings.node_quiet.total_seconds())
        near = self._incidents.near(job, [NODE + node], quiet)
        recoveries = self._incidents.recovery_times(job.cluster, node, job.onset - quiet) if near else []

        def recovered_between(other: AffectedJob) -> bool:
            earlier, later = sorted((job, other), key=lambda each: each.onset)
            return any(earlier.onset < recovery <= later.well_until for recovery in recoveries)

        return next((each.alert_id for each in near if not recovered_between(each.job)), None)

    def _add_other_failure(self, record: Record, job: AffectedJob) -> None:
        diagnosis = record.diagnosis
        is_storage = find_cause(self._causes, diagnosis.cause).component == "storage"
        if diagnosis.sub_domain not in _JOB_DOMAINS and not is_storage:
            # The job may have died of a node fault that only another job's logs show.
            subjects = [NODE + node for node in diagnosis.workload.nodes]
            for each in self._incidents.near(job, subjects, _SAME_FAULT_SECONDS):
                if each.job.onset >= job.started:
                    self._incidents.join({"beside " + each.subject: each.alert_id}, job)
                    return
        if is_for_operators(diagnosis, self._causes):
            kind, subject = "shared", CAUSE + diagnosis.cause
        else:
            # A job's requeues, and the other tasks of a Slurm array, share an alert.
            family = job.job_id if "/" in job.job_id else job.job_id.partition("_")[0]
            kind, subject = "job", f"job {family}"
        if near := self._incidents.near(job, [subject], int(self._settings.shared_quiet.total_seconds())):
            self._incidents.join({subject: near[0].alert_id}, job)
        else:
            self._open(record, job, kind, [subject], [])

    def _open(self, record: Record, job: AffectedJob, kind: str, subjects: list[str], nodes: list[str]) -> None:
        title = _title(kind, record.diagnosis, nodes, self._causes)
        content = alert_content(alert_id(*job.key, *subjects), kind, title, nodes, record)
        self._incidents.open(content, subjects, job)


def rebuild_after_correction(content: Content, jobs: Iterable[Record], causes: Mapping[str, Cause]) -> Content | None:
    """Rebuilds an unsent alert from the first of its jobs that still supports it, if any."""
    for record in jobs:
        kind, diagnosis = content["kind"], record.diagnosis
        nodes = [node for node in blamed_nodes(diagnosis) if node in content["nodes"]]
        supports_it = bool(nodes) if kind == "node" else diagnosis.cause == content["diagnosis"]["cause"]
        if supports_it:
            rebuilt = alert_content(content["id"], kind, _title(kind, diagnosis, nodes, causes), nodes, record)
            return rebuilt | {"created_at": content["created_at"]}
    return None


def _title(kind: str, diagnosis: Diagnosis, nodes: Sequence[str], causes: Mapping[str, Cause]) -> str:
    cause = causes.get(diagnosis.cause)
    title = cause.title if cause else diagnosis.cause
    title = title[:1].upper() + title[1:]
    if kind == "node":
        return f"{title if diagnosis.responsible_nodes else 'Possible fault, not confirmed,'} on {listed(nodes)}"
    return f"Job {diagnosis.workload.id}: {title}" if kind == "job" else title
