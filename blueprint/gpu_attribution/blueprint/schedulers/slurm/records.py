"""Turns accounting rows into attempts, each with the text that the engine is given."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from gpu_attribution.blueprint.core import connectors
from gpu_attribution.blueprint.evidence.description import Description
from gpu_attribution.blueprint.evidence.sacct import SacctRow, SacctRun, attempts_by_job, read_time
from gpu_attribution.blueprint.evidence.scope import build_scope
from gpu_attribution.blueprint.schedulers.slurm.accounting import SacctmgrEvent
from gpu_attribution.engine.text.wording import printable

_SHOWN = "JobID JobIDRaw Cluster JobName User Account Partition State ExitCode Start End NodeList AllocTRES FailedNode"
# A requeue submits a job anew at once. A later record with its id is another job's: ids wrap.
_LONGEST_REQUEUE = timedelta(days=1)


@dataclass(frozen=True)
class SlurmJob:
    id: str
    cluster: str
    runs: list[SacctRun]


def jobs_in(rows: Iterable[SacctRow]) -> list[SlurmJob]:
    """Where an id was used again, the later job comes later."""
    by_cluster: defaultdict[str, list[SacctRow]] = defaultdict(list)
    for row in rows:
        by_cluster[row.get("cluster") or ""].append(row)
    return [
        SlurmJob(name, cluster, runs)
        for cluster, own in by_cluster.items()
        for name, every in attempts_by_job(own, UTC).items()
        for runs in _lineages(every)
    ]


def as_attempt(job: SlurmJob, run: SacctRun) -> connectors.Attempt:
    row, later = run.row, job.runs[run.number :]
    array, _, task = job.id.partition("_")
    rows = [each.row for each in job.runs[: run.number]] + [*run.components, *run.steps] + [each.row for each in later]
    shown = [_cleaned(each) for each in rows]
    described = SacctRun(_cleaned(row), run.start, run.end, run.number, run.components)
    return connectors.Attempt(
        workload=build_scope(job.id, Description(), described, (), None, UTC).workload,
        submitted=read_time(row.get("submit"), UTC),
        next_start=later[0].start if later else None,
        all_starts=tuple(each.start for each in job.runs if each.start),
        aliases=frozenset(run.aliases),
        uid=int(uid) if (uid := row.get("uid") or "").isdecimal() else None,
        placeholders={
            "raw_job_id": row.get("jobidraw") or job.id,
            "work_dir": row.get("workdir") or "",
            **({"array_job_id": array, "array_task_id": task} if task else {}),
        },
        records={"sacct": _table(_SHOWN.split(), ([each.values[n] for n in _SHOWN.lower().split()] for each in shown))},
    )


def events_table(events: Sequence[SacctmgrEvent]) -> str:
    rows = ([each.node, _stamp(each.start), _stamp(each.end), each.state, printable(each.reason)] for each in events)
    return _table(["NodeName", "TimeStart", "TimeEnd", "State", "Reason"], rows)


def _lineages(runs: Sequence[SacctRun]) -> Iterator[list[SacctRun]]:
    lineage: list[SacctRun] = []
    for run in runs:
        if lineage and not _is_rerun(lineage[-1], run):
            yield lineage
            lineage = []
        lineage.append(run)
        run.number = len(lineage)
    yield lineage


def _is_rerun(before: SacctRun, run: SacctRun) -> bool:
    submitted = read_time(run.row.get("submit"), UTC)
    soon = not (submitted and before.end) or submitted - before.end < _LONGEST_REQUEUE
    return soon and before.row.get("user") == run.row.get("user")


def _cleaned(row: SacctRow) -> SacctRow:
    """On one line, and with times that say their zone."""
    values = {name: printable(re.sub(r"[\r\n]", " ", row.get(name) or "")) for name in _SHOWN.lower().split()}
    values = {name: text if name == "jobname" else text.replace("|", "/") for name, text in values.items()}
    times = {name: f"{_stamp(time)}Z" for name in ("start", "end") if (time := read_time(row.get(name), UTC))}
    return row._replace(values=values | times)


def _stamp(time: datetime | None) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%S}" if time else "Unknown"


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join("|".join(row) + "\n" for row in (columns, *rows))
