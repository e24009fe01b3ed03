"""Builds the scope of a diagnosis from job.toml and the scheduler's record. Where they differ, job.toml wins."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo

from gpu_attribution.blueprint.evidence.description import Description
from gpu_attribution.blueprint.evidence.sacct import SacctRow, SacctRun, read_time
from gpu_attribution.engine.model.diagnosis import Coverage, Workload
from gpu_attribution.engine.model.inputs import SchedulerRecord, Scope
from gpu_attribution.engine.model.sections.evidence import Evidence
from gpu_attribution.engine.text.clock import HOUR, fixed_zone
from gpu_attribution.rules.parsers.job_states import terminal_state


def build_scope(
    job: str | None,
    described: Description,
    run: SacctRun | None,
    later: Sequence[SacctRun],
    attempt: int | None,
    zone: tzinfo,
) -> Scope:
    row = run.row if run else SacctRow("", 0, {})
    start, end = described.window(zone)
    nodes = described.nodes or (run.nodes if run else ())
    refused = run.nodes_refused if run and not nodes else None
    gpus = described.gpu_count or (described.gpus_per_node or 0) * len(nodes) or (run.gpu_count if run else None)
    model = re.search(r"gres/gpu:([\w.-]+)=", row.get("alloctres") or "")
    workload = Workload(
        id=job,
        attempt=run.number if run else attempt or described.attempt,
        cluster=described.cluster or row.get("cluster"),
        scheduler=(described.scheduler or "").lower() or ("slurm" if run else None),
        name=described.name or row.get("jobname"),
        user=described.user or row.get("user"),
        account=described.account or row.get("account"),
        partition=described.partition or row.get("partition"),
        state=described.state or row.get("state"),
        exit_code=row.exit[0] if described.exit_code is None else described.exit_code,
        start=start or (run.start if run else None),
        end=end or (run.end if run else None),
        nodes=nodes,
        gpus_per_node=described.gpus_per_node
        or (gpus // len(nodes) if gpus and nodes and not gpus % len(nodes) else None),
        gpu_count=gpus,
        gpu_model=model[1] if model else None,
    )
    last_step = _last_step(run, zone) if run else None
    state = terminal_state(workload.state)
    step_failed = last_step is not None and terminal_state(last_step.state) == "fail"
    failed_parts = [part for part in (run.components if run else ()) if terminal_state(part.state) == "fail"]
    # The steps of a job that is requeued fail of being killed.
    if (
        state in ("pass", "unknown")
        and workload.state != "REQUEUED"
        and (workload.exit_code or described.signal or step_failed or failed_parts)
    ):
        state = "fail"

    records = []
    if run and terminal_state(row.state) == terminal_state(workload.state):
        records.append(_record(row, workload.end))
    elif workload.state or workload.exit_code or described.signal:
        text = f"state = {workload.state or 'unknown'}" + (
            f", exit_code = {workload.exit_code}" if workload.exit_code else ""
        )
        text += f", signal = {described.signal}" if described.signal else ""
        evidence = Evidence(source="job.toml", line=None, time=workload.end, text=text)
        records.append(
            SchedulerRecord(
                state=workload.state or "",
                exit_code=workload.exit_code,
                signal=described.signal or None,
                evidence=evidence,
            )
        )
    if run and state != "pass":
        steps = [step for step in run.steps if step is last_step or not _is_numbered(step)]
        records += [
            _record(step, read_time(step.get("end"), zone))
            for step in (*failed_parts, *steps)
            if terminal_state(step.state) == "fail"
        ]
    written = [time for time in (described.start, described.end) if time]
    return Scope(
        workload=workload,
        terminal_state=state,
        records=tuple(records),
        steps_known=last_step is not None,
        job_aliases=frozenset(run.aliases if run else ()),
        next_attempt_start=later[0].start.timestamp() if later and later[0].start else None,
        as_of=as_of.replace(tzinfo=as_of.tzinfo or zone).timestamp() if (as_of := described.as_of) else None,
        timezone=zone,
        window_unread=_why_no_window(described, row, workload),
        window_is_zoneless=all(time.tzinfo is None for time in written) if written else is_zoneless(row),
        offsets=tuple(
            (time.timestamp(), int(ahead.total_seconds())) for time in written if (ahead := time.utcoffset())
        ),
        max_drain_nodes=described.max_drain_nodes,
        coverage=(
            Coverage(
                collector="sacct",
                status="partial" if refused else "ok",
                source=row.source,
                sources_read=1,
                lines_read=1 + len(run.steps),
                error=refused and f"the job's nodes are not known: {refused}",
            ),
        )
        if run
        else (),
    )


def _why_no_window(described: Description, row: SacctRow, workload: Workload) -> str | None:
    if described.end and not described.without_whole_days().end:
        return "job.toml gives `end` without a time of day"
    return None if workload.start and workload.end else row.times_refused


def is_zoneless(row: SacctRow) -> bool:
    """Whether the row's times change with the zone that they are read in."""
    return any(read_time(row.get(name), UTC) != read_time(row.get(name), fixed_zone(HOUR)) for name in ("start", "end"))


def _is_numbered(step: SacctRow) -> bool:
    return step.id.partition(".")[2][:1].isdecimal()


def _last_step(run: SacctRun, zone: tzinfo) -> SacctRow | None:
    """The step that ended last; among equals, the one listed last."""

    def end(step: SacctRow) -> float:
        time = read_time(step.get("end"), zone)
        return time.timestamp() if time else 0

    return max(reversed([step for step in run.steps if _is_numbered(step)]), key=end, default=None)


def _record(row: SacctRow, end: datetime | None) -> SchedulerRecord:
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
