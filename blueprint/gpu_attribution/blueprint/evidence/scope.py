"""Builds the scope of a diagnosis from job.toml and the scheduler's record. Where they differ, job.toml wins."""

import re
from datetime import datetime, tzinfo

from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.sacct import SacctRow, SacctRun, read_time
from gpu_attribution.engine import Coverage, Evidence, Workload
from gpu_attribution.engine.model.diagnosis import TerminalState
from gpu_attribution.engine.model.inputs import SchedulerRecord, Scope
from gpu_attribution.rules.parsers.job_states import terminal_state


def build_scope(job: str | None, job_file: JobFile, run: SacctRun | None, attempt: int | None, zone: tzinfo) -> Scope:
    """`run` is the attempt as sacct lists it, if it does. Times that state no zone are read in `zone`."""
    workload = _build_workload(job, job_file, run, attempt, zone)
    last_step = _find_last_step(run, zone) if run else None
    state = _find_terminal_state(workload, job_file, run, last_step)
    records = _job_records(workload, job_file, run)
    if run and state != "pass":
        steps = [step for step in run.steps if step is last_step or not _is_numbered(step)]
        failed = filter(_has_failed, (*run.components, *steps))
        records += [_to_record(row, read_time(row.get("end"), zone)) for row in failed]
    stated_times = [time for time in (job_file.start, job_file.end) if time]
    if stated_times:
        window_is_zoneless = all(time.tzinfo is None for time in stated_times)
    else:
        window_is_zoneless = run is not None and run.row.is_zoneless
    offsets = [(time, time.utcoffset()) for time in stated_times]
    as_of = job_file.as_of
    return Scope(
        workload=workload,
        terminal_state=state,
        records=tuple(records),
        steps_known=last_step is not None,
        job_aliases=frozenset(run.aliases if run else ()),
        as_of=as_of.replace(tzinfo=as_of.tzinfo or zone).timestamp() if as_of else None,
        timezone=zone,
        window_unread=_explain_missing_window(workload, job_file, run),
        window_is_zoneless=window_is_zoneless,
        offsets=tuple((time.timestamp(), int(offset.total_seconds())) for time, offset in offsets if offset),
        max_drain_nodes=job_file.max_drain_nodes,
        coverage=(_sacct_coverage(workload, run),) if run else (),
    )


def _build_workload(
    job: str | None, job_file: JobFile, run: SacctRun | None, attempt: int | None, zone: tzinfo
) -> Workload:
    default_scheduler = "slurm" if run else None
    attempt = run.number if run else attempt or job_file.attempt
    run = run or SacctRun(SacctRow("", 0, {}), None, None)
    start, end = job_file.window(zone)
    nodes = job_file.nodes or run.nodes
    gpus_per_node = job_file.gpus_per_node or None
    gpu_count = job_file.gpu_count or (gpus_per_node or 0) * len(nodes) or run.gpu_count
    if not gpus_per_node and gpu_count and nodes and gpu_count % len(nodes) == 0:
        gpus_per_node = gpu_count // len(nodes)
    gpu_model = re.search(r"gres/gpu:([\w.-]+)=", run.row.get("alloctres") or "")
    return Workload(
        id=job,
        attempt=attempt,
        cluster=job_file.cluster or run.row.get("cluster"),
        scheduler=(job_file.scheduler or "").lower() or default_scheduler,
        name=job_file.name or run.row.get("jobname"),
        user=job_file.user or run.row.get("user"),
        account=job_file.account or run.row.get("account"),
        partition=job_file.partition or run.row.get("partition"),
        state=job_file.state or run.row.get("state"),
        exit_code=run.row.exit[0] if job_file.exit_code is None else job_file.exit_code,
        start=start or run.start,
        end=end or run.end,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        gpu_count=gpu_count,
        gpu_model=gpu_model[1] if gpu_model else None,
    )


def _find_terminal_state(
    workload: Workload, job_file: JobFile, run: SacctRun | None, last_step: SacctRow | None
) -> TerminalState:
    """A job whose state is COMPLETED has still failed if its exit code, its last step or a component says so."""
    state = terminal_state(workload.state)
    # The steps of a requeued job fail only because they are killed.
    if state not in ("pass", "unknown") or workload.state == "REQUEUED":
        return state
    part_failed = (last_step and _has_failed(last_step)) or (run and any(map(_has_failed, run.components)))
    return "fail" if workload.exit_code or job_file.signal or part_failed else state


def _job_records(workload: Workload, job_file: JobFile, run: SacctRun | None) -> list[SchedulerRecord]:
    """The record of how the whole job ended, if there is one: sacct's row, unless job.toml disagrees with it."""
    if run and terminal_state(run.state) == terminal_state(workload.state):
        return [_to_record(run.row, workload.end)]
    if not (workload.state or workload.exit_code or job_file.signal):
        return []
    keys = {"state": workload.state or "unknown", "exit_code": workload.exit_code, "signal": job_file.signal}
    text = ", ".join(f"{key} = {value}" for key, value in keys.items() if value)
    evidence = Evidence(source="job.toml", line=None, time=workload.end, text=text)
    state, signal = workload.state or "", job_file.signal or None
    return [SchedulerRecord(state=state, exit_code=workload.exit_code, signal=signal, evidence=evidence)]


def _sacct_coverage(workload: Workload, run: SacctRun) -> Coverage:
    problem = None if workload.nodes else run.expand_nodes()[1]
    return Coverage(
        collector="sacct",
        status="partial" if problem else "ok",
        source=run.row.source,
        sources_read=1,
        lines_read=1 + len(run.steps),
        error=problem and f"the job's nodes are not known: {problem}",
    )


def _explain_missing_window(workload: Workload, job_file: JobFile, run: SacctRun | None) -> str | None:
    if job_file.end and not job_file.without_whole_days().end:
        return "job.toml gives `end` without a time of day"
    if run and not (workload.start and workload.end):
        return run.row.time_problem
    return None


def _has_failed(row: SacctRow) -> bool:
    return terminal_state(row.state) == "fail"


def _is_numbered(step: SacctRow) -> bool:
    """Whether srun started the step. Slurm's own are called `batch` and `extern`."""
    return step.id.partition(".")[2][:1].isdecimal()


def _find_last_step(run: SacctRun, zone: tzinfo) -> SacctRow | None:
    """The step that ended last; among equals, the one listed last."""

    def end(step: SacctRow) -> float:
        time = read_time(step.get("end"), zone)
        return time.timestamp() if time else 0

    return max(filter(_is_numbered, reversed(run.steps)), key=end, default=None)


def _to_record(row: SacctRow, end: datetime | None) -> SchedulerRecord:
    text = " ".join(filter(None, (row.id, row.state, row.get("exitcode"))))
    exit_code, signal = row.exit
    failed_node = row.get("failednode")
    return SchedulerRecord(
        state=row.state,
        exit_code=exit_code,
        signal=signal,
        failed_node=failed_node if failed_node and re.fullmatch(r"\w[\w.-]*", failed_node) else None,
        evidence=Evidence(source=row.source, line=row.line, time=end, text=text),
    )
