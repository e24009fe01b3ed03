"""Takes from the logs themselves what no scheduler record said: which job, which nodes, which attempt."""

from dataclasses import replace

from gpu_attribution.engine.correlate.tolerances import USUAL_SHUTDOWN
from gpu_attribution.engine.errors import InputError, WrongCall
from gpu_attribution.engine.extract.lines import ENDS_ATTEMPT
from gpu_attribution.engine.extract.logs import Extraction
from gpu_attribution.engine.model.diagnosis import Coverage, Finding
from gpu_attribution.engine.model.events import Event, Progress, Source
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import listed, natural_order

_SHORTEST_REQUEUE = 100


def leave_out_other_jobs(scope: Scope, found: Extraction) -> Scope:
    """A job's log may say whose it is. Where logs name different jobs, only the chosen job's are kept."""
    named: dict[Source, set[str]] = {}
    for event in found.events:
        if event.from_job and "job" in event.fields:
            named.setdefault(event.source, set()).add(event.fields["job"])
    jobs = sorted(set().union(*named.values()), key=natural_order)
    if len(jobs) < 2 or set.intersection(*named.values()):
        return scope
    if scope.workload.id is None:
        raise WrongCall(f"several jobs here: {listed(jobs, 20)}; pick one with --job ID")
    others = {source for source, ids in named.items() if ids.isdisjoint(scope.job_ids)}
    if len(others) == len(named):  # an array's tasks print ids of their own
        return scope
    found.sources = [source for source in found.sources if source not in others]
    found.events = [event for event in found.events if event.source not in others]
    found.progress = [mark for mark in found.progress if mark.source not in others]
    found.unknown_lines = [line for line in found.unknown_lines if line[0] not in others]
    skipped = [
        Coverage(
            collector="files", status="empty", source=source.name, error=f"skipped: belongs to job {min(named[source])}"
        )
        for source in others
    ]
    return replace(scope, coverage=(*scope.coverage, *skipped))


def read_controller_log(scope: Scope, found: Extraction) -> Scope:
    """A scheduler's log may name the job, and say where it ran."""
    workload = scope.workload
    records = [event for event in found.events if event.source.log_class == "controller" and "job" in event.fields]
    jobs = sorted({event.fields["job"] for event in records}, key=natural_order)
    if workload.id is None:
        own = {event.fields.get("job") for event in found.events if event.source.log_class == "job"} & set(jobs)
        if len(jobs) > 1 and not any(source.log_class == "job" for source in found.sources):
            raise WrongCall(f"the scheduler's log holds several jobs ({listed(jobs, 20)}); pick one with --job ID")
        workload = replace(workload, id=own.pop() if len(own) == 1 else jobs[0] if len(jobs) == 1 else None)
    allocations = [event for event in records if event.fields["job"] == workload.id and "nodelist" in event.fields]
    if allocations and not workload.nodes and not workload.attempt:
        latest = max(allocations, key=lambda event: event.last.time or 0)
        try:
            workload = replace(workload, nodes=hostlist.expand(latest.fields["nodelist"]))
        except hostlist.HostlistTooLarge as error:
            latest.source.error = latest.source.error or f"the job's nodes are not known: {error}"
        except InputError:  # cut short
            pass
    return replace(scope, workload=workload)


def narrow_to_attempt(scope: Scope, found: Extraction) -> tuple[Scope, list[Finding]]:
    """In a log that a requeued job appended to, scope the attempt asked for, else the last, and list the others."""
    workload = scope.workload
    if workload.start or workload.end:
        return scope, []
    ends: list[float] = []
    kills = {event.first.time: event for event in found.events if ENDS_ATTEMPT in event.tags and event.first.time}
    for time, kill in sorted(kills.items(), key=lambda item: item[0]):
        if (not ends or time - ends[-1] > 60) and _ran_again(kill, time, found):
            ends.append(time)

    count = len(ends) + 1
    attempt = workload.attempt or count
    listing = "; ".join(
        f"{number} ended {to_datetime(end):%Y-%m-%d %H:%M:%S} UTC" for number, end in enumerate(ends, 1)
    )
    if attempt > count:
        raise WrongCall(f"no attempt {attempt}: the logs show {count}" + (f" ({listing})" if ends else ""))
    if not ends:
        return scope, []
    workload = replace(
        workload,
        attempt=attempt,
        start=to_datetime(ends[attempt - 2] + 1) if attempt > 1 else None,
        end=to_datetime(ends[attempt - 1]) if attempt < count else None,
    )
    scope = replace(scope, workload=workload)
    if attempt < count:
        # What is known of how the job ended describes its last attempt.
        workload = replace(workload, state=None, exit_code=None)
        scope = replace(scope, workload=workload, terminal_state="unknown", records=())
    summary = f"The log holds {count} attempts ({listing}). This is attempt {attempt}; pick another with --attempt."
    return scope, [Finding(id="scope.several_attempts", summary=summary)]


def _ran_again(kill: Event, time: float, found: Extraction) -> bool:
    marks = [mark for mark in found.progress if mark.source is kill.source]
    before = [_number(mark) for mark in marks if mark.at.line <= kill.first.line]
    after = [_number(mark) for mark in marks if mark.at.line > kill.first.line]
    resumed_from_checkpoint = bool(before) and len(after) > 1 and min(after) < before[-1]
    # What a dying job prints is errors; a dated line among them, with an error of its own below it, is a new start.
    failed_anew = any(
        event.source is kill.source and event.cause and (event.first.earliest or 0) > time + _SHORTEST_REQUEUE
        for event in found.events
        if "slurm" not in event.tags
    )
    return resumed_from_checkpoint or failed_anew or (kill.source.last_time or 0) > time + USUAL_SHUTDOWN


def _number(mark: Progress) -> tuple[int, ...]:
    return tuple(int(part) for part in mark.step.split("/") if part.isdecimal())
