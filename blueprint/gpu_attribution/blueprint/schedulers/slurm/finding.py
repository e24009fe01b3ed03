"""Finds what one id stands for: a job, an array's tasks, a heterogeneous job's parts, or jobs on several clusters."""

import re
import time
from collections.abc import Sequence

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.evidence.sacct import SacctRow
from gpu_attribution.blueprint.schedulers.slurm.accounting import Accounting, is_stub
from gpu_attribution.blueprint.schedulers.slurm.controller import Controller
from gpu_attribution.blueprint.schedulers.slurm.records import SlurmJob, jobs_in
from gpu_attribution.rules.parsers.job_states import terminal_state

# The controller tells accounting of new jobs only every five seconds.
_PAUSES = (0.25, 0.5, 1, 1, 1.5, 2, 2)
_TASKS = re.compile(r"(\d+)(?:-(\d+)(?::(\d+))?)?")


def find_jobs(accounting: Accounting, controller: Controller, job_id: str, clusters: Sequence[str]) -> list[SlurmJob]:
    """Of the jobs that had the same id on a cluster, the latest."""
    for pause in (*_PAUSES, None):
        rows = _rows(accounting, job_id, clusters)
        jobs = list({(job.cluster, job.id): job for job in jobs_in(rows)}.values())
        stub = any(map(is_stub, rows))
        if not stub and (len(jobs) > 1 or not _is_behind(controller, job_id, jobs, clusters)):
            break
        if pause:
            time.sleep(pause)
        elif stub or not jobs:
            raise BackendError(f"Slurm's accounting does not have all of job {job_id} yet; ask again in a moment")
    return jobs


def _rows(accounting: Accounting, job_id: str, clusters: Sequence[str]) -> list[SacctRow]:
    rows = accounting.jobs([job_id], clusters)
    array, _, task = job_id.partition("_")
    if task and not rows:
        rows = [row for row in accounting.jobs([array], clusters) if _waits_in(row, int(task))]
    if leaders := {row.id.partition("+")[0] for row in rows if "+" in row.id.partition(".")[0]} - {job_id}:
        rows = accounting.jobs(sorted(leaders), clusters)
    return [row._replace(values={**row.values, "jobid": job_id}) if task and "[" in row.id else row for row in rows]


def _waits_in(row: SacctRow, task: int) -> bool:
    """Tasks that have not started share one row, such as 5236_[0-9%2]."""
    ranges = _TASKS.findall(row.id.partition("[")[2].partition("%")[0])
    return any(task in range(int(low), int(high or low) + 1, int(step or 1) or 1) for low, high, step in ranges)


def _is_behind(controller: Controller, job_id: str, jobs: Sequence[SlurmJob], clusters: Sequence[str]) -> bool:
    """Whether the controller knows of a submission, a start or an end that accounting has yet to record."""
    run = jobs[0].runs[-1] if jobs else None
    if run and terminal_state(run.state) != "running":
        return False
    cluster = clusters[0] if len(clusters) == 1 else None
    if len(clusters) > 1 and not jobs:
        return False
    try:
        known = controller.jobs([job_id], jobs[0].cluster if len(clusters) > 1 else cluster)
    except BackendError:
        return False
    states = {fields.get("JobState", "").partition(" ")[0] for fields in known.values()}
    return bool(states) and (run is None or not states & {run.state, "CONFIGURING"})
