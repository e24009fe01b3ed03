"""Diagnoses a node over a window of time, with the jobs that ran on it. Nothing is stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Literal

from gpu_attribution.blueprint.collectors.runner import collect, collect_second_look
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Question, traits_of
from gpu_attribution.blueprint.core.corrections import Verdict
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.core.records import Filters, Record, key_of
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.sacct import read_time
from gpu_attribution.blueprint.features.advice.current import CurrentAdvice, current_advice
from gpu_attribution.blueprint.features.advice.node_state import COMMAND_WAIT_SECONDS, Present, find_node
from gpu_attribution.blueprint.fleet.suspects.device_history import NodeRecord, node_record
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands, format_time_argument
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.engine import Coverage, Diagnosis, Event, Phase, Ruling, Timeline, Workload, rule, unrelated
from gpu_attribution.engine.correlate.ruleset import Rule
from gpu_attribution.engine.errors import InputError, WrongCall
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.diagnosis import Action, Finding, Symptom
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.wording import printable, shorten
from gpu_attribution.rules.advice.repairs import NODE_WARNING_PREFIXES, SET_DOWN
from gpu_attribution.rules.loading.causes import find_cause
from gpu_attribution.rules.parsers.job_states import terminal_state

_MAX_JOBS = 200
_MAX_DIAGNOSED = 5
_MAX_WINDOW = timedelta(days=366)

Health = Literal["faulty", "doubtful", "out_of_service", "healthy", "unknown"]


@dataclass(frozen=True, kw_only=True)
class JobOnNode:
    id: str | None
    user: str | None
    state: str | None
    start: datetime | None
    end: datetime | None
    # None for a job that was not diagnosed.
    cause: str | None = None
    summary: str | None = None
    # Whether this node is responsible for it.
    at_fault: bool = False
    # None unless the diagnosis is stored.
    diagnosis_id: str | None = None


@dataclass(frozen=True)
class NodeJobs:
    # The latest first.
    listed: list[JobOnNode]
    # The diagnoses of the jobs whose failure the node is responsible for.
    failed_by_it: list[Diagnosis]
    # The jobs for which the engine blamed the node, and an operator cleared it.
    cleared: list[Record]
    problems: list[str]


def find_node_jobs(pipeline: Pipeline, database: Database | None, window: Workload) -> NodeJobs:
    """The jobs on the window's one node. A few failures that are not stored are diagnosed now."""
    node, problems = window.nodes[0], []
    records: list[Record] = []
    if database:
        search = DiagnosisSearch(database)
        page = search.page(Filters(node=node, cluster=window.cluster, since=window.start), _MAX_JOBS)
        records = search.records_of(page)
    stored = {key_of(each.diagnosis.workload): (each.diagnosis, str(each.id)) for each in records}
    ran = {key: diagnosis.workload for key, (diagnosis, _) in stored.items()}
    try:
        ran |= {key_of(each): each for each in _ask_scheduler(pipeline, window)}
    except (BackendError, StoreError) as error:
        problems.append(f"the scheduler's jobs: {error}")
    blamed = [each for each in records if node in Verdict.of(each.engine_diagnosis).blamed_nodes]
    cleared = [each for each in blamed if node not in Verdict.of(each.diagnosis).blamed_nodes]
    jobs, diagnoses_left = NodeJobs([], [], cleared, problems), _MAX_DIAGNOSED
    latest_first = sorted(ran.items(), key=lambda each: each[1].end or datetime.max.replace(tzinfo=UTC), reverse=True)
    for key, workload in latest_first[:_MAX_JOBS]:
        diagnosis, diagnosis_id = stored.get(key, (None, None))
        if diagnosis and workload.end and not diagnosis.workload.end:  # it was diagnosed while it still ran
            diagnosis = diagnosis_id = None
        if not diagnosis and diagnoses_left and terminal_state(workload.state) not in ("pass", "running"):
            diagnoses_left -= 1
            diagnosis = _diagnose_job(pipeline, database, workload, problems)
        at_fault = diagnosis is not None and node in diagnosis.responsible_nodes
        if diagnosis and at_fault:
            jobs.failed_by_it.append(diagnosis)
        facts = {name: getattr(workload, name) for name in ("id", "user", "state", "start", "end")}
        if diagnosis:
            facts |= {"cause": diagnosis.cause, "summary": diagnosis.summary}
        jobs.listed.append(JobOnNode(**facts, at_fault=at_fault, diagnosis_id=diagnosis_id))
    return jobs


def _ask_scheduler(pipeline: Pipeline, window: Workload) -> Iterator[Workload]:
    node, since, until = window.nodes[0], window.start or datetime.now(UTC), window.end or datetime.now(UTC)
    if window.scheduler != "slurm":
        attempts = pipeline.scheduler[window.scheduler or ""].ended(since, until, lambda _: True)
        yield from (attempt.workload for attempt in attempts if node in attempt.workload.nodes)
        return
    # A job's owner controls none of these fields, so none can contain the delimiter.
    command = ["sacct", "--allusers", "--allocations", "--duplicates", "--noheader", "--parsable", "--delimiter=|"]
    command += ["--format=JobID,Cluster,User,State,Start,End", f"--nodelist={node}"]
    command += [f"--starttime={format_time_argument(since)}", f"--endtime={format_time_argument(until)}"]
    if window.cluster:
        command.append(f"--clusters={window.cluster}")
    for line in Commands(pipeline.config.slurm).run(*command).split("\n"):
        fields = line.split("|")
        if len(fields) != 7:
            continue
        job, cluster, user, state, start, end, _ = fields
        if user and (began := read_time(start, UTC)):
            name, ended = job.partition("+")[0], read_time(end, UTC)
            yield Workload(id=name, cluster=cluster, user=printable(user), state=state, start=began, end=ended)


def _diagnose_job(
    pipeline: Pipeline, database: Database | None, job: Workload, problems: list[str]
) -> Diagnosis | None:
    try:
        attempts = pipeline.scheduler.attempts(job.id or "", job.cluster)
        attempt = next((each for each in attempts if each.workload.start == job.start), None)
        stored_evidence = Diagnoses(database).stored_evidence(key_of(job)) if database else ()
        return pipeline.diagnose(attempt, stored_evidence).diagnosis if attempt else None
    except (BackendError, InputError, WrongCall) as error:
        problems.append(f"job {job.id}: {error}")
        return None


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
    """Keeps only faults that call for a drain, so that no lesser error hides a later fault."""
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
        """What the node logged only during a job that it was cleared of is no fault."""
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
