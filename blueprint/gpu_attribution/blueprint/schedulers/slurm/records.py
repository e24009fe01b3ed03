"""Turns accounting rows into attempts, each with its sacct table as the text that the engine reads."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from gpu_attribution.blueprint.core import connectors
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.sacct import SacctRow, SacctRun, attempts_by_job, read_time
from gpu_attribution.blueprint.evidence.scope import build_scope
from gpu_attribution.blueprint.schedulers.slurm.accounting import EVENT_FIELDS, SacctmgrEvent
from gpu_attribution.engine.text.wording import printable

_COLUMNS = (
    *("JobID", "JobIDRaw", "Cluster", "JobName", "User", "Account", "Partition"),
    *("State", "ExitCode", "Start", "End", "NodeList", "AllocTRES", "FailedNode"),
)
_KEYS = [column.lower() for column in _COLUMNS]
# A requeue resubmits a job at once. A record with the same id that comes later is another job's, since ids wrap.
_MAX_REQUEUE_DELAY = timedelta(days=1)


@dataclass(frozen=True)
class SlurmJob:
    id: str
    cluster: str
    runs: list[SacctRun]


def jobs_in(rows: Iterable[SacctRow]) -> list[SlurmJob]:
    """Groups rows into jobs. Where an id was reused, the later job comes later."""
    by_cluster: defaultdict[str, list[SacctRow]] = defaultdict(list)
    for row in rows:
        by_cluster[row.get("cluster") or ""].append(row)
    jobs = []
    for cluster, cluster_rows in by_cluster.items():
        for job_id, all_runs in attempts_by_job(cluster_rows, UTC).items():
            jobs += [SlurmJob(job_id, cluster, runs) for runs in _split_reused_id(all_runs)]
    return jobs


def as_attempt(job: SlurmJob, run: SacctRun) -> connectors.Attempt:
    row, later = run.row, job.runs[run.number :]
    array, _, task = job.id.partition("_")
    rows = [each.row for each in job.runs[: run.number]] + [*run.components, *run.steps] + [each.row for each in later]
    shown = [_clean_row(each) for each in rows]
    described = SacctRun(_clean_row(row), run.start, run.end, run.number, run.components)
    uid = row.get("uid") or ""
    placeholders = {"raw_job_id": row.get("jobidraw") or job.id, "work_dir": row.get("workdir") or ""}
    if task:
        placeholders |= {"array_job_id": array, "array_task_id": task}
    return connectors.Attempt(
        workload=build_scope(job.id, JobFile(), described, (), None, UTC).workload,
        submitted=read_time(row.get("submit"), UTC),
        next_start=later[0].start if later else None,
        all_starts=tuple(each.start for each in job.runs if each.start),
        aliases=frozenset(run.aliases),
        uid=int(uid) if uid.isdecimal() else None,
        placeholders=placeholders,
        records={"sacct": _table(_COLUMNS, ([each.values[key] for key in _KEYS] for each in shown))},
    )


def events_table(events: Sequence[SacctmgrEvent]) -> str:
    rows = []
    for node, start, end, state, reason in events:
        rows.append([node, _format_time(start), _format_time(end), state, printable(reason)])
    return _table(EVENT_FIELDS, rows)


def _split_reused_id(runs: Sequence[SacctRun]) -> Iterator[list[SacctRun]]:
    """Splits the runs of one id into the jobs that had it, and numbers each job's runs from 1."""
    same_job: list[SacctRun] = []
    for run in runs:
        if same_job and not _is_rerun(same_job[-1], run):
            yield same_job
            same_job = []
        same_job.append(run)
        run.number = len(same_job)
    yield same_job


def _is_rerun(before: SacctRun, run: SacctRun) -> bool:
    submitted = read_time(run.row.get("submit"), UTC)
    soon = not (submitted and before.end) or submitted - before.end < _MAX_REQUEUE_DELAY
    return soon and before.row.get("user") == run.row.get("user")


def _clean_row(row: SacctRow) -> SacctRow:
    """Returns the row on one line, and with times that state their zone."""
    values = {name: printable(re.sub(r"[\r\n]", " ", row.get(name) or "")) for name in _KEYS}
    values = {name: text if name == "jobname" else text.replace("|", "/") for name, text in values.items()}
    times = {name: f"{_format_time(time)}Z" for name in ("start", "end") if (time := read_time(row.get(name), UTC))}
    return row._replace(values=values | times)


def _format_time(time: datetime | None) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%S}" if time else "Unknown"


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join("|".join(row) + "\n" for row in (columns, *rows))
