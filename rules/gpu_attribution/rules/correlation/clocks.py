"""Scope in time, for the lines of a node whose clock is off, unread or absent. The engine's `dating` reads clocks."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, noted, rule
from gpu_attribution.engine.dating.kernel_times import last_uptime
from gpu_attribution.engine.dating.skew import can_produce, is_gpu_error
from gpu_attribution.engine.dating.verdicts import CLOCK_UNDECIDED
from gpu_attribution.engine.extract.stamps import looks_dated
from gpu_attribution.engine.text.clock import DAY, HOUR, OFFSETS, fixed_zone, offset_at
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.conditions import node_of, recoveries
from gpu_attribution.rules.correlation.failure import failure_span
from gpu_attribution.rules.correlation.lost_gpus import cannot_find_a_gpu
from gpu_attribution.rules.correlation.scope import OUT_OF_SCOPE
from gpu_attribution.rules.correlation.signs import set_aside, times_of

# A log is taken to be saved within this time of the job's end; within the longer one if the job's own error agrees.
_SAVED_WITHIN, _SAVED_AT_LAST = HOUR, 3 * DAY
# A job that was running when its node went down has printed its errors by then.
_LONGEST_TIMEOUT = 2 * HOUR
_LAST_WORDS, _STEPS_FOR_A_PACE = 1800, 3
_COINCIDENT = 60
_VAGUEST_FAILURE = 900


def _system_faults(job: Timeline) -> list[Event]:
    return job.related_of_kind(
        lambda event: event.source.log_class == "node" and event.cause and not event.from_metrics
    )


def _own_errors(job: Timeline, fault: Event) -> list[Event]:
    """The job's errors about a GPU that the fault can have produced, on its node."""
    node = node_of(job, fault)
    errors = [error for error in job.related_of_kind(is_gpu_error) if can_produce(job, fault, error)]
    return [error for error in errors if error.node == node or not (error.node or job.workload.nodes)]


def _pace(job: Timeline) -> tuple[float, float] | None:
    """The time of the job's last step, and the seconds between its steps, if they are all dated."""
    steps = sorted({mark.at.time or 0 for mark in job.progress})
    if len(steps) < _STEPS_FOR_A_PACE or not steps[0]:
        return None
    return steps[-1], median(later - earlier for earlier, later in pairwise(steps))


@rule(Phase.SCOPE)
def clock_is_off(job: Timeline) -> Iterator[Ruling]:
    """A GPU's fault within 15 minutes of its own rank's error, or its loss that soon before a stall, caused it.

    The node's clock is taken to be off by that much, and the verdict is less sure.
    """
    told = set()
    for event in _system_faults(job) if job.skews else ():
        if skew := job.skews.get(event.node):
            off = f"is taken to be about {duration(skew)} {'fast' if skew > 0 else 'slow'}"
            yield doubtful(event, f"the clock of {event.node} {off}", kind="time")
            if event.node not in told:
                told.add(event.node)
                sentence = f"The clock of {event.node} {off}, and its times are corrected: check its time service."
                yield noted(event, sentence, finding="clock.skew")


@rule(Phase.SCOPE)
def date_cannot_be_read(job: Timeline) -> Iterator[Ruling]:
    """A line whose date cannot be read may be of any age. It counts only with its own rank's error."""
    if not (job.has_job_log or job.workload.start):
        return
    for event in _system_faults(job):
        at = event.last
        between_dates = at.earliest is not None and at.latest is not None and at.earliest >= job.scope.window[0]
        # A line with no stamp at all is as old as the lines around it.
        among_them = event.source.has_unread_dates and at.estimate is None and at.uptime is None
        if at.time is not None or between_dates or not (looks_dated(at.raw) or among_them):
            continue
        if _own_errors(job, event) and not recoveries(job, event):
            yield doubtful(event, "the root line's date cannot be read", kind="time")
        else:
            reason = "its date cannot be read; save the log with `journalctl -o short-iso` or `dmesg --time-format iso`"
            yield set_aside(job, event, reason, "clock.unreadable", alternative=True)


@rule(Phase.SCOPE)
def older_than_the_job(job: Timeline) -> Iterator[Ruling]:
    """A line with only an uptime is older than the job if its log runs on for much longer than the job did."""
    start, end = job.workload.start, job.workload.end
    if not (job.has_job_log or start):
        return
    # A fault that ends a job comes near its end, however long the job ran.
    lasted = min((end - start).total_seconds(), DAY) if start and end else DAY
    for event in _system_faults(job):
        at = event.last
        if at.estimate is None and at.uptime is not None and (last := last_uptime(event.source, event.node, job.hosts)):
            age = (last.uptime or 0) - at.uptime
            if age > lasted + _SAVED_WITHIN and (age > _SAVED_AT_LAST or not _own_errors(job, event)):
                reason = f"by uptime it is {duration(age)} older than its log's end; `dmesg -T` would date it"
                yield set_aside(job, event, reason, OUT_OF_SCOPE, alternative=age < _SAVED_AT_LAST)


@rule(Phase.SCOPE)
def booted_before_the_job(job: Timeline) -> Iterator[Ruling]:
    """With no window, a GPU's fault is not the job's if its node may have booted again before the job ran."""
    if job.workload.start or not job.has_job_log:
        return
    steps = [mark.at.time for mark in job.progress if mark.at.time is not None]
    firsts = [source.first_time for source in job.sources if source.log_class == "job" and source.first_time]
    # A job that finds no GPU has only just started.
    at_start_up = not job.progress and any(cannot_find_a_gpu(job, error) for error in job.candidates)
    running = max(steps) if steps else min(firsts) - (0 if at_start_up else _LONGEST_TIMEOUT) if firsts else None
    for event in _system_faults(job):
        if not (job.is_node_fault(event) and "gpu" in event.tags and (returns := recoveries(job, event))):
            continue
        if running is not None and any(time is not None and time < running for time in returns):
            yield set_aside(job, event, "the node was back in service before the job ran", OUT_OF_SCOPE)
        elif at_start_up and (running is None or None in returns):
            reason = "the node came back after it, and only `start` in job.toml can tell whether before the job"
            yield set_aside(job, event, reason, CLOCK_UNDECIDED, alternative=True)


@rule(Phase.SCOPE)
def long_after_the_last_step(job: Timeline) -> Iterator[Ruling]:
    """With no end, a job that logged dated steps and then an error was over within three steps or half an hour."""
    errors = [event for event in job.candidates if event.from_job and job.weight(event) != "weak"]
    if job.workload.end or not errors or not (pace := _pace(job)):
        return
    last = max(pace[0], *(source.last_time or 0 for source in job.sources if source.log_class == "job"))
    over = last + max(_LAST_WORDS, _STEPS_FOR_A_PACE * pace[1])
    for event in _system_faults(job):
        if (late := (event.first.earliest or 0) - over - event.signature.lag) > 0:
            reason = f"logged {duration(late + over - last)} after the job's last dated line"
            yield set_aside(job, event, reason, OUT_OF_SCOPE, alternative=True)


@rule(Phase.SCOPE)
def window_cannot_be_read(job: Timeline) -> Iterator[Ruling]:
    """Where the scheduler's times cannot be read, a node's fault counts only if the job's own log ties it in."""
    if not job.scope.window_unread:
        return
    spans = [span] if (span := failure_span(job)) else []
    # An undated error came before the step after the last one was due.
    if pace := _pace(job):
        spans.append((pace[0], pace[0] + pace[1]))
    for event in _system_faults(job):
        lag, times = event.signature.lag + _COINCIDENT, times_of([event])
        coincides = any(low - _COINCIDENT <= time <= high + lag for low, high in spans for time in times)
        if not (
            coincides
            or event.fields.get("job") in job.job_ids
            or (_own_errors(job, event) and not recoveries(job, event))
        ):
            yield set_aside(
                job, event, f"nothing ties it to the job: {job.scope.window_unread}", CLOCK_UNDECIDED, alternative=True
            )


@rule(Phase.ORDER)
def coincident_in_another_zone(job: Timeline) -> Iterator[Ruling]:
    """A fault that lies exactly a zone's offset from the failure, in logs whose zone is a guess, is pointed out."""
    if job.scope.timezone_stated or any(map(job.is_node_fault, job.candidates)):
        return
    faults = [
        event
        for event in job.of_kind(lambda event: event.source.log_class == "node" and job.is_node_fault(event))
        if event.signature.weight == "firm"
        and event.last.time is not None
        and job.status(event).standing == "unrelated"
        and (not job.workload.nodes or node_of(job, event) in job.workload.nodes)
        and _zone_is_a_guess(job, event)
    ]
    if not faults or not (span := failure_span(job)) or span[1] - span[0] > _VAGUEST_FAILURE:
        return
    for fault in faults:
        time = fault.last.time or 0
        gaps = (gap for offset in OFFSETS if offset for gap in (offset, -offset))
        if gap := next((gap for gap in gaps if span[0] - _COINCIDENT <= time - gap <= span[1] + _COINCIDENT), None):
            zone = fixed_zone((offset_at(fault.source.zone, time) + gap + DAY // 2) % DAY - DAY // 2)
            setting = (
                "the zone of the job's times: give `start` and `end` in job.toml with their offsets"
                if all(stamp.has_zone for stamp in fault.source.stamps)
                else f"the zone of {fault.source.name}: if that is {zone}, set --timezone"
            )
            sentence = f"{fault.summary}: it lies {duration(gap)} from the failure. "
            sentence += f"Whether it is the cause depends on {setting}."
            yield noted(fault, sentence, finding=CLOCK_UNDECIDED)
            yield from (
                doubtful(root, "a node's fault may be the cause, in another zone", kind="time")
                for root in job.candidates
            )


def _zone_is_a_guess(job: Timeline, fault: Event) -> bool:
    if not (fault.source.zone_stated or all(stamp.has_zone for stamp in fault.source.stamps)):
        return True
    return job.scope.window_is_zoneless or not (job.workload.start or job.workload.end)
