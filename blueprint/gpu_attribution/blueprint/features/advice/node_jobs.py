"""Lists the jobs that ran on a node in a window, with their verdicts.

A few failures that are not in the store are diagnosed for the list. Those diagnoses are not stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.corrections import Verdict
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.core.records import Filters, Record, key_of
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.evidence.sacct import read_time
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands, format_time_argument
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.engine import Diagnosis, InputError, Workload
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import printable
from gpu_attribution.rules.parsers.job_states import terminal_state

_MAX_JOBS = 200
_MAX_DIAGNOSED = 5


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
    """`window` has the node, its scheduler and cluster, a start and an end."""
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
    cleared = [each for each in records if _blames(each.engine_diagnosis, node) and not _blames(each.diagnosis, node)]
    jobs, diagnoses_left = NodeJobs([], [], cleared, problems), _MAX_DIAGNOSED
    latest_first = sorted(ran.items(), key=lambda each: each[1].end or datetime.max.replace(tzinfo=UTC), reverse=True)
    for key, workload in latest_first[:_MAX_JOBS]:
        diagnosis, diagnosis_id = stored.get(key, (None, None))
        if diagnosis and workload.end and not diagnosis.workload.end:  # it was diagnosed while it still ran
            diagnosis = diagnosis_id = None
        if not diagnosis and diagnoses_left and terminal_state(workload.state) not in ("pass", "running"):
            diagnoses_left -= 1
            diagnosis = _diagnose(pipeline, database, workload, problems)
        at_fault = diagnosis is not None and node in diagnosis.responsible_nodes
        if diagnosis and at_fault:
            jobs.failed_by_it.append(diagnosis)
        facts = {name: getattr(workload, name) for name in ("id", "user", "state", "start", "end")}
        cause, summary = (diagnosis.cause, diagnosis.summary) if diagnosis else (None, None)
        jobs.listed.append(
            JobOnNode(**facts, cause=cause, summary=summary, at_fault=at_fault, diagnosis_id=diagnosis_id)
        )
    return jobs


def _blames(diagnosis: Diagnosis, node: str) -> bool:
    return node in Verdict.of(diagnosis).blamed_nodes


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


def _diagnose(pipeline: Pipeline, database: Database | None, job: Workload, problems: list[str]) -> Diagnosis | None:
    try:
        attempts = pipeline.scheduler.attempts(job.id or "", job.cluster)
        attempt = next((each for each in attempts if each.workload.start == job.start), None)
        stored_evidence = Diagnoses(database).stored_evidence(key_of(job)) if database else ()
        return pipeline.diagnose(attempt, stored_evidence).diagnosis if attempt else None
    except (BackendError, InputError, WrongCall) as error:
        problems.append(f"job {job.id}: {error}")
        return None
