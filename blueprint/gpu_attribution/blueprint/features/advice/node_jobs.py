"""The jobs that ran on a node in a window, with their verdicts. What is not stored is diagnosed, and not kept."""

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

MOST_JOBS = 200
_MOST_DIAGNOSED = 5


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
    # Those that the node is responsible for.
    failed_by_it: list[Diagnosis]
    # Those that the engine put down to the node, and an operator did not.
    cleared: list[Record]
    problems: list[str]


def find_node_jobs(pipeline: Pipeline, database: Database | None, window: Workload) -> NodeJobs:
    """`window` has the node, its scheduler and cluster, a start and an end."""
    node, problems = window.nodes[0], []
    records: list[Record] = []
    if database:
        search = DiagnosisSearch(database)
        page = search.page(Filters(node=node, cluster=window.cluster, since=window.start), MOST_JOBS)
        records = search.records_of(page)
    stored = {key_of(each.diagnosis.workload): (each.diagnosis, str(each.id)) for each in records}
    ran = {key: diagnosis.workload for key, (diagnosis, _) in stored.items()}
    try:
        ran |= {key_of(each): each for each in _from_the_scheduler(pipeline, window)}
    except (BackendError, StoreError) as error:
        problems.append(f"the scheduler's jobs: {error}")
    cleared = [each for each in records if _blames(each.engine_diagnosis, node) and not _blames(each.diagnosis, node)]
    jobs, allowance = NodeJobs([], [], cleared, problems), _MOST_DIAGNOSED
    latest_first = sorted(ran.items(), key=lambda each: each[1].end or datetime.max.replace(tzinfo=UTC), reverse=True)
    for key, workload in latest_first[:MOST_JOBS]:
        diagnosis, number = stored.get(key, (None, None))
        if diagnosis and workload.end and not diagnosis.workload.end:
            diagnosis = number = None
        if not diagnosis and allowance and terminal_state(workload.state) not in ("pass", "running"):
            allowance -= 1
            diagnosis = _diagnosed(pipeline, database, workload, problems)
        at_fault = diagnosis is not None and node in diagnosis.responsible_nodes
        jobs.failed_by_it.extend([diagnosis] if diagnosis and at_fault else [])
        facts = {name: getattr(workload, name) for name in ("id", "user", "state", "start", "end")}
        cause, summary = (diagnosis.cause, diagnosis.summary) if diagnosis else (None, None)
        jobs.listed.append(JobOnNode(**facts, cause=cause, summary=summary, at_fault=at_fault, diagnosis_id=number))
    return jobs


def _blames(diagnosis: Diagnosis, node: str) -> bool:
    verdict = Verdict.of(diagnosis)
    return node in (*verdict.nodes, *verdict.drains)


def _from_the_scheduler(pipeline: Pipeline, window: Workload) -> Iterator[Workload]:
    node, since, until = window.nodes[0], window.start or datetime.now(UTC), window.end or datetime.now(UTC)
    if window.scheduler != "slurm":
        attempts = pipeline.scheduler[window.scheduler or ""].ended(since, until, lambda _: True)
        yield from (attempt.workload for attempt in attempts if node in attempt.workload.nodes)
        return
    # No field here is in the hands of a job's owner, so none can hold the delimiter.
    output = Commands(pipeline.config.slurm).run(
        *("sacct", "--allusers", "--allocations", "--duplicates", "--noheader", "--parsable", "--delimiter=|"),
        *("--format=JobID,Cluster,User,State,Start,End", f"--nodelist={node}"),
        *(f"--starttime={format_time_argument(since)}", f"--endtime={format_time_argument(until)}"),
        *([f"--clusters={window.cluster}"] if window.cluster else []),
    )
    for job, cluster, user, state, start, end, _ in (
        v for line in output.split("\n") if len(v := line.split("|")) == 7
    ):
        if user and (began := read_time(start, UTC)):
            name, ended = job.partition("+")[0], read_time(end, UTC)
            yield Workload(id=name, cluster=cluster, user=printable(user), state=state, start=began, end=ended)


def _diagnosed(pipeline: Pipeline, database: Database | None, job: Workload, problems: list[str]) -> Diagnosis | None:
    try:
        attempts = pipeline.scheduler.attempts(job.id or "", job.cluster)
        attempt = next((each for each in attempts if each.workload.start == job.start), None)
        kept = Diagnoses(database).stored_evidence(key_of(job)) if database else ()
        return pipeline.diagnose(attempt, kept).diagnosis if attempt else None
    except (BackendError, InputError, WrongCall) as error:
        problems.append(f"job {job.id}: {error}")
        return None
