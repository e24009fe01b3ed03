"""Takes from the logs what no scheduler record said: which job this is, its nodes, and which attempt."""

from dataclasses import replace

from gpu_attribution.engine.correlate.tolerances import USUAL_SHUTDOWN
from gpu_attribution.engine.errors import InputError, WrongCall
from gpu_attribution.engine.extract.lines import ENDS_ATTEMPT
from gpu_attribution.engine.extract.logs import Extraction
from gpu_attribution.engine.model.diagnosis import Coverage, Finding
from gpu_attribution.engine.model.events import Event, Progress, Source
from gpu_attribution.engine.model.inputs import Platforms, Scope
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import listed, natural_order

# A requeued job does not start again sooner than this.
_MIN_REQUEUE_SECONDS = 100
# Kills that are closer together than this end the same attempt.
_SAME_KILL_SECONDS = 60


def narrow_scope(scope: Scope, extraction: Extraction, platforms: Platforms) -> tuple[Scope, list[Finding]]:
    """Also removes the logs of other jobs from `extraction`. Raises WrongCall if the user has to pick a job."""
    scope = _leave_out_other_jobs(scope, extraction)
    scope = _read_controller_log(scope, extraction)
    return _narrow_to_attempt(scope, extraction, platforms)


def _leave_out_other_jobs(scope: Scope, extraction: Extraction) -> Scope:
    """A job's log may name its job. Where logs name different jobs, only the chosen job's are kept."""
    job_ids: dict[Source, set[str]] = {}
    for event in extraction.events:
        if event.from_job and "job" in event.fields:
            job_ids.setdefault(event.source, set()).add(event.fields["job"])
    jobs = sorted(set().union(*job_ids.values()), key=natural_order)
    if len(jobs) < 2 or set.intersection(*job_ids.values()):
        return scope
    if scope.workload.id is None:
        raise WrongCall(f"several jobs here: {listed(jobs, 20)}; pick one with --job ID")
    others = {source: min(ids) for source, ids in job_ids.items() if ids.isdisjoint(scope.job_ids)}
    if len(others) == len(job_ids):  # an array's tasks print ids of their own
        return scope
    extraction.sources = [source for source in extraction.sources if source not in others]
    extraction.events = [event for event in extraction.events if event.source not in others]
    extraction.progress = [mark for mark in extraction.progress if mark.source not in others]
    extraction.unknown_lines = [each for each in extraction.unknown_lines if each.source not in others]
    skipped = [
        Coverage(collector="files", status="empty", source=source.name, error=f"skipped: belongs to job {job}")
        for source, job in others.items()
    ]
    return replace(scope, coverage=(*scope.coverage, *skipped))


def _read_controller_log(scope: Scope, extraction: Extraction) -> Scope:
    """A scheduler's log may name the job, and say where it ran."""
    workload = scope.workload
    records = [event for event in extraction.events if event.source.log_class == "controller" and "job" in event.fields]
    jobs = sorted({event.fields["job"] for event in records}, key=natural_order)
    if workload.id is None and len(jobs) == 1:
        workload = replace(workload, id=jobs[0])
    elif workload.id is None and jobs:
        if not any(source.log_class == "job" for source in extraction.sources):
            raise WrongCall(f"the scheduler's log holds several jobs ({listed(jobs, 20)}); pick one with --job ID")
        own = {event.fields.get("job") for event in extraction.events if event.source.log_class == "job"} & set(jobs)
        workload = replace(workload, id=own.pop() if len(own) == 1 else None)
    allocations = [event for event in records if event.fields["job"] == workload.id and "nodelist" in event.fields]
    if allocations and not workload.nodes and not workload.attempt:
        latest = max(allocations, key=lambda event: event.last.time or 0)
        try:
            workload = replace(workload, nodes=hostlist.expand(latest.fields["nodelist"]))
        except hostlist.HostlistTooLarge as error:
            latest.source.error = latest.source.error or f"the job's nodes are not known: {error}"
        except InputError:  # the line was cut short
            pass
    return replace(scope, workload=workload)


def _narrow_to_attempt(scope: Scope, extraction: Extraction, platforms: Platforms) -> tuple[Scope, list[Finding]]:
    """A requeued job may append to its log. This picks the attempt that was asked for, or else the last."""
    workload = scope.workload
    if workload.start or workload.end:
        return scope, []
    kills = {event.first.time: event for event in extraction.events if ENDS_ATTEMPT in event.tags and event.first.time}
    ends: list[float] = []
    for time in sorted(kills):
        is_new_kill = not ends or time - ends[-1] > _SAME_KILL_SECONDS
        if is_new_kill and _ran_again(kills[time], time, extraction, platforms):
            ends.append(time)

    count = len(ends) + 1
    attempt = workload.attempt or count
    endings = [f"{number} ended {to_datetime(end):%Y-%m-%d %H:%M:%S} UTC" for number, end in enumerate(ends, 1)]
    listing = "; ".join(endings)
    if attempt > count:
        raise WrongCall(f"no attempt {attempt}: the logs show {count}" + (f" ({listing})" if ends else ""))
    if not ends:
        return scope, []
    workload = replace(workload, attempt=attempt, start=to_datetime(ends[attempt - 2] + 1) if attempt > 1 else None)
    if attempt < count:
        # What is known of how the job ended describes only its last attempt.
        workload = replace(workload, end=to_datetime(ends[attempt - 1]), state=None, exit_code=None)
        scope = replace(scope, terminal_state="unknown", records=())
    summary = f"The log holds {count} attempts ({listing}). This is attempt {attempt}; pick another with --attempt."
    return replace(scope, workload=workload), [Finding(id="scope.several_attempts", summary=summary)]


def _ran_again(kill: Event, time: float, extraction: Extraction, platforms: Platforms) -> bool:
    marks = [mark for mark in extraction.progress if mark.source is kill.source]
    before = [_step_numbers(mark) for mark in marks if mark.at.line <= kill.first.line]
    after = [_step_numbers(mark) for mark in marks if mark.at.line > kill.first.line]
    resumed_from_checkpoint = bool(before) and len(after) > 1 and min(after) < before[-1]
    # A dying job prints errors too. Only one that follows a much later dated line belongs to a new attempt.
    failed_again = any(
        event.source is kill.source and event.cause and (event.first.earliest or 0) > time + _MIN_REQUEUE_SECONDS
        for event in extraction.events
        if platforms.scheduler_tags.isdisjoint(event.tags)
    )
    return resumed_from_checkpoint or failed_again or (kill.source.last_time or 0) > time + USUAL_SHUTDOWN


def _step_numbers(mark: Progress) -> tuple[int, ...]:
    return tuple(int(part) for part in mark.step.split("/") if part.isdecimal())
