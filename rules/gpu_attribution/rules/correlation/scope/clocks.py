"""Scope rules for a node's lines whose time is wrong, unreadable or missing. `engine.dating` reads the clocks."""

from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, noted, rule
from gpu_attribution.engine.correlate.ruleset import rule_with_cases
from gpu_attribution.engine.correlate.timeline import cached_between_rulings
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK
from gpu_attribution.engine.dating.kernel_times import last_uptime
from gpu_attribution.engine.dating.skew import can_produce, is_gpu_error
from gpu_attribution.engine.dating.verdicts import CLOCK_UNDECIDED
from gpu_attribution.engine.extract.stamps import looks_dated
from gpu_attribution.engine.text.clock import DAY, HOUR
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.common import OUT_OF_SCOPE, dismiss, times_of
from gpu_attribution.rules.correlation.failure_window import failure_window
from gpu_attribution.rules.correlation.gpu_state import cannot_find_a_gpu, recovery_times

# A log is assumed to be saved within this time of the job's end, or within the longer one if the job's error agrees.
_USUAL_SAVE_DELAY = HOUR
_MAX_SAVE_DELAY = 3 * DAY
# A job that was running when its node went down has printed its errors within this time.
_MAX_ERROR_DELAY = 2 * HOUR
# A job that has failed is over within this time of its last dated line, or within this many steps if that is longer.
_MAX_SECONDS_AFTER_LOG = 30 * 60
_MAX_STEPS_AFTER_LOG = 3
_MIN_STEPS_FOR_INTERVAL = 3


@rule(Phase.SCOPE)
def clock_is_off(job: Timeline) -> Iterator[Ruling]:
    """A GPU's fault within 15 minutes of its own rank's error, or its loss that soon before a stall, is the cause.

    The node's clock is assumed to be off by that much, and the verdict has lower confidence.
    """
    reported = set()
    for fault in fault_of_another_time.select(job):
        if skew := job.skews.get(fault.node):
            is_off = f"is taken to be about {duration(skew)} {'fast' if skew > 0 else 'slow'}"
            yield doubtful(fault, f"the clock of {fault.node} {is_off}", kind="time")
            if fault.node not in reported:
                reported.add(fault.node)
                sentence = f"The clock of {fault.node} {is_off}, and its times are corrected: check its time service."
                yield noted(fault, sentence, finding="clock.skew")


@rule_with_cases(Phase.SCOPE)
def fault_of_another_time(job: Timeline) -> list[Event]:
    """Where a fault's date or the job's window is missing, other evidence decides whether the fault is in scope."""
    return job.related_of_kind(lambda each: each.source.log_class == "node" and each.cause and not each.from_metrics)


@fault_of_another_time.case
def date_cannot_be_read(job: Timeline, fault: Event) -> Iterator[Ruling]:
    """A line whose date cannot be read may be of any age, so it counts only if a rank on its node had a GPU error."""
    at = fault.last
    is_between_dates = at.earliest is not None and at.latest is not None and at.earliest >= job.scope.window[0]
    if at.time is not None or is_between_dates or not (job.has_job_log or job.workload.start):
        return
    # A line with no timestamp at all is as old as the lines around it.
    is_among_unread_dates = fault.source.has_unread_dates and at.estimate is None and at.uptime is None
    if not (looks_dated(at.raw) or is_among_unread_dates):
        return
    if _has_matching_error(job, fault) and not recovery_times(job, fault):
        yield doubtful(fault, "the date of the fault's line cannot be read", kind="time")
    else:
        reason = "its date cannot be read; save the log with `journalctl -o short-iso` or `dmesg --time-format iso`"
        yield dismiss(job, fault, reason, "clock.unreadable", alternative=True)


@fault_of_another_time.case
def older_than_the_job(job: Timeline, fault: Event) -> Iterator[Ruling]:
    """A line with only an uptime is older than the job if its log runs on for much longer than the job did."""
    start, end, at = job.workload.start, job.workload.end, fault.last
    if at.estimate is not None or at.uptime is None or not (job.has_job_log or start):
        return
    last = last_uptime(fault.source, fault.node, job.hosts)
    if last is None:
        return
    age = (last.uptime or 0) - at.uptime
    # A fault that ends a job comes near its end, however long the job ran.
    run_time = min((end - start).total_seconds(), DAY) if start and end else DAY
    if age > run_time + _USUAL_SAVE_DELAY and (age > _MAX_SAVE_DELAY or not _has_matching_error(job, fault)):
        reason = f"by uptime it is {duration(age)} older than its log's end; `dmesg -T` would date it"
        yield dismiss(job, fault, reason, OUT_OF_SCOPE, alternative=age < _MAX_SAVE_DELAY)


@fault_of_another_time.case
def booted_before_the_job(job: Timeline, fault: Event) -> Iterator[Ruling]:
    """If the job's start is unknown, a GPU's fault is not its cause when the node may have rebooted before it ran."""
    if job.workload.start or not job.has_job_log or not job.is_node_fault(fault) or "gpu" not in fault.tags:
        return
    recoveries = recovery_times(job, fault)
    if not recoveries:
        return
    running = _time_known_to_be_running(job)
    if running is not None and any(time is not None and time < running for time in recoveries):
        yield dismiss(job, fault, "the node was back in service before the job ran", OUT_OF_SCOPE)
    elif _found_no_gpu_at_start_up(job) and (running is None or None in recoveries):
        reason = "the node came back after it; set `start` in job.toml to tell whether that was before the job"
        yield dismiss(job, fault, reason, CLOCK_UNDECIDED, alternative=True)


@fault_of_another_time.case
def long_after_the_last_step(job: Timeline, fault: Event) -> Iterator[Ruling]:
    """If the job's end is unknown, and it logged dated steps and then an error, it was over within three steps or half
    an hour."""
    if job.workload.end or not _has_step_interval(job):
        return
    window = failure_window(job)
    last_line = max(window.step_times[-1], window.log_end or 0)
    delay = (fault.first.earliest or 0) - fault.signature.lag - last_line
    is_late = delay > max(_MAX_SECONDS_AFTER_LOG, _MAX_STEPS_AFTER_LOG * window.step_interval)
    if is_late and _has_own_error(job):
        reason = f"logged {duration(delay)} after the job's last dated line"
        yield dismiss(job, fault, reason, OUT_OF_SCOPE, alternative=True)


@fault_of_another_time.case
def window_cannot_be_read(job: Timeline, fault: Event) -> Iterator[Ruling]:
    """If the scheduler's times cannot be read, a node's fault counts only when the job's own log ties it to the job."""
    if not job.scope.window_unread or fault.fields.get("job") in job.job_ids:
        return
    window = failure_window(job)
    spans = [window.span] if window.span else []
    # An undated error came before the step after the last one was due.
    if _has_step_interval(job):
        spans.append((window.step_times[-1], window.step_times[-1] + window.step_interval))
    for earliest, latest in spans:
        max_time = latest + fault.signature.lag + REPORTING_SLACK
        if any(earliest - REPORTING_SLACK <= time <= max_time for time in times_of([fault])):
            return
    if not _has_matching_error(job, fault) or recovery_times(job, fault):
        reason = f"nothing ties it to the job: {job.scope.window_unread}"
        yield dismiss(job, fault, reason, CLOCK_UNDECIDED, alternative=True)


def _has_matching_error(job: Timeline, fault: Event) -> bool:
    """Whether the job logged a GPU error that the fault can have produced, on the fault's node."""
    node = job.node_of(fault)
    errors = (error for error in job.related_of_kind(is_gpu_error) if can_produce(job, fault, error))
    return any(error.node == node or not (error.node or job.workload.nodes) for error in errors)


@cached_between_rulings
def _has_step_interval(job: Timeline) -> bool:
    """Whether the job's steps are all dated, and there are enough of them to tell how long one takes."""
    are_dated = all(mark.at.time for mark in job.progress)
    return are_dated and len(failure_window(job).step_times) >= _MIN_STEPS_FOR_INTERVAL


@cached_between_rulings
def _has_own_error(job: Timeline) -> bool:
    return any(event.from_job and job.weight(event) != "weak" for event in job.candidates)


@cached_between_rulings
def _found_no_gpu_at_start_up(job: Timeline) -> bool:
    return not job.progress and any(cannot_find_a_gpu(job, error) for error in job.candidates)


def _time_known_to_be_running(job: Timeline) -> float | None:
    """The latest time at which the job cannot have failed yet."""
    window = failure_window(job)
    if window.step_times:
        return window.step_times[-1]
    # A job that finds no GPU fails at once. Any other job's first dated line may be a late error.
    if window.log_start is None or _found_no_gpu_at_start_up(job):
        return window.log_start
    return window.log_start - _MAX_ERROR_DELAY
