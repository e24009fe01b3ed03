"""Diagnoses a node over a window of time, whether or not a job ran on it. The result is not stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Literal

from gpu_attribution.blueprint.collectors.runner import collect, collect_second_look
from gpu_attribution.blueprint.core.connectors import Attempt, Question, traits_of
from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.features.advice.current import CurrentAdvice, current_advice
from gpu_attribution.blueprint.features.advice.node_jobs import JobOnNode, find_node_jobs
from gpu_attribution.blueprint.features.advice.node_state import COMMAND_WAIT_SECONDS, Present, find_node
from gpu_attribution.blueprint.fleet.suspects.device_history import NodeRecord, node_record
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.engine import (
    Coverage,
    Diagnosis,
    Event,
    Finding,
    Phase,
    Ruling,
    Symptom,
    Timeline,
    Workload,
    rule,
    unrelated,
)
from gpu_attribution.engine.correlate.ruleset import Rule
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.diagnosis import Action
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.wording import printable, shorten
from gpu_attribution.rules.advice.repairs import NODE_WARNING_PREFIXES, SET_DOWN
from gpu_attribution.rules.loading.causes import find_cause

Health = Literal["faulty", "doubtful", "out_of_service", "healthy", "unknown"]

_MAX_WINDOW = timedelta(days=366)


@dataclass(frozen=True, kw_only=True)
class NodeReport:
    """What `attribution diagnose --node` shows."""

    node: str
    cluster: str | None
    scheduler: str
    since: datetime
    until: datetime
    health: Health
    # These three describe the fault, if there is one.
    cause: str | None
    symptoms: tuple[Symptom, ...]
    actions: tuple[Action, ...]
    summary: str
    present: Present
    current_advice: tuple[CurrentAdvice, ...]
    findings: tuple[Finding, ...]
    jobs: tuple[JobOnNode, ...]
    # None without a store.
    history: NodeRecord | None
    coverage: tuple[Coverage, ...]


@rule(Phase.ORDER)
def only_the_nodes_own_faults(job: Timeline) -> Iterator[Ruling]:
    """Leaves only faults that call for a drain, so that no program's error or warning hides a later fault."""
    for event in job.candidates:
        status = job.status(event)
        if not (status.blames_node or status.drain):
            yield unrelated(event, "it is no fault of the node")
        elif _has_cleared(job, event):
            yield unrelated(event, "it has cleared since", finding="fault.minor")
        elif not status.drain or (status.weight != "firm" and "needs-reset" not in event.tags):
            yield unrelated(event, "by itself, it does not call for a drain", finding="fault.minor")


def _has_cleared(job: Timeline, fault: Event) -> bool:
    """Whether a later line about the same device reports that the fault is over."""

    def subject(event: Event) -> tuple[object, ...]:
        return event.source, event.device, event.fields.get("port")

    cleared_by = (each for each in job.events if fault.name in each.signature.clears)
    return any(subject(each) == subject(fault) and each.last.line > fault.last.line for each in cleared_by)


def _rule_for_cleared_jobs(cleared: Sequence[Record]) -> Rule:
    @rule(Phase.SCOPE)
    def cleared_by_an_operator(job: Timeline) -> Iterator[Ruling]:
        """If an operator cleared the node of a job's failure, what it logged only during that job is no fault."""
        for record in cleared:
            workload = record.diagnosis.workload
            opens, closes = Scope(workload=workload).window
            for event in job.candidates:
                if all(each.time is not None and opens <= each.time <= closes for each in event.occurrences):
                    yield unrelated(event, f"an operator cleared the node of job {workload.id}", finding="fault.minor")

    return cleared_by_an_operator


def diagnose_node(
    pipeline: Pipeline, database: Database | None, node: str, period: timedelta, cluster: str | None = None
) -> NodeReport:
    if not timedelta(0) < period <= _MAX_WINDOW:
        raise WrongCall("--since takes from a second to 366 days")
    config, until = pipeline.config, datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=1)
    scheduler, cluster, present = find_node(database, config, node, cluster)
    window = Workload(scheduler=scheduler, cluster=cluster, nodes=(node,), start=until - period, end=until)
    jobs = find_node_jobs(pipeline, database, window)
    node_diagnosis = _diagnose_from_node_logs(pipeline, window, jobs.cleared)
    history = node_record(database, config, node, cluster) if database else None
    fault: Diagnosis | None = node_diagnosis
    if not any(each.is_drain_or_escalation for each in node_diagnosis.actions):
        causes = pipeline.ruleset.causes
        fault = next((each for each in jobs.failed_by_it if not _was_only_set_down(each, causes)), None)
    findings = tuple(
        each for each in node_diagnosis.findings if each.id != "fault.out_of_scope" and "scope." not in each.id
    )
    health, verdict = _assess_health(pipeline, node_diagnosis, fault, findings, present, history)
    current = current_advice(database, config, fault, COMMAND_WAIT_SECONDS) if fault else []
    return NodeReport(
        node=node,
        cluster=cluster,
        scheduler=scheduler,
        since=until - period,
        until=until,
        health=health,
        cause=fault.cause if fault else None,
        symptoms=tuple(each for each in fault.symptoms if each.role == "root") if fault else (),
        actions=tuple(each for each in fault.actions if each.node == node) if fault else (),
        summary=printable(f"Node {node} {verdict}"),
        present=present,
        current_advice=tuple(each for each in current if each.node == node),
        findings=findings,
        jobs=tuple(jobs.listed),
        history=history,
        coverage=(
            *(each for each in node_diagnosis.coverage if each.collector != "job_logs"),
            *(Coverage(collector="jobs", status="error", error=printable(each)) for each in jobs.problems),
        ),
    )


def _diagnose_from_node_logs(pipeline: Pipeline, window: Workload, cleared: Sequence[Record]) -> Diagnosis:
    config, ruleset = pipeline.config, pipeline.ruleset
    collectors = {
        name: each for name, each in pipeline.collectors.items() if not traits_of(each[0]).reads_only_job_logs
    }
    collected = collect(collectors, Attempt(workload=window), config.zone())
    collected = collect_second_look(collectors, Attempt(workload=window), config.zone(), Question(), collected)
    job = JobFile.from_workload(window, timezone=config.zone(), max_drain_nodes=config.advice.max_drain_nodes)
    added = (_rule_for_cleared_jobs(cleared), only_the_nodes_own_faults)
    rules = tuple(sorted((*added, *ruleset.rules), key=lambda each: each.phase))
    evidence = EvidenceSet(job, collected.items, collected.coverage)
    return analyse_evidence(evidence, replace(ruleset, rules=rules)).diagnosis


def _was_only_set_down(job: Diagnosis, causes: Mapping[str, Cause]) -> bool:
    """Whether the job failed only because the node was set down, which shows no fault by itself."""
    return find_cause(causes, job.cause).kind == "node_lost" and any(each.name == SET_DOWN for each in job.symptoms)


def _assess_health(
    pipeline: Pipeline,
    node_diagnosis: Diagnosis,
    fault: Diagnosis | None,
    findings: Sequence[Finding],
    present: Present,
    history: NodeRecord | None,
) -> tuple[Health, str]:
    """The node's health, and the words that follow its name in the summary."""
    if fault:
        cause = pipeline.ruleset.causes.get(fault.cause)
        named = cause.title if cause and cause.blames_node else None
        roots = (shorten(each.summary, 100) for each in fault.symptoms if each.role == "root")
        return "faulty", f"had a fault: {named or next(roots, fault.cause)}"
    if present.out_of_service:
        return "out_of_service", f"is {present.state}: {present.reason}"
    if any(each.id.startswith(NODE_WARNING_PREFIXES) for each in findings):
        return "doubtful", "shows warnings, and no fault that calls for a drain"
    if history and history.suspects:
        return "doubtful", "shows no fault now, but is a suspect"
    read = {each.collector for each in node_diagnosis.coverage if each.status == "ok"}
    if read.isdisjoint(("kernel_logs", "metrics")):
        return "unknown", "cannot be judged: no kernel log and no metric of it was read"
    if any(each.status == "error" for each in node_diagnosis.coverage):
        return "unknown", "shows no fault, but some of its evidence could not be read"
    return "healthy", "looks healthy"
