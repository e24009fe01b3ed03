"""Which fault wins? Every comparison between candidates is here. The rules pick the rivals and word the ruling.

The sections are in the order in which the phases use them. No cause wins by a fixed priority.
"""

from gpu_attribution.engine import Event, Timeline
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY
from gpu_attribution.engine.model.definitions import WEIGHT_ORDER
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.rules.correlation.common import is_uncaught

# Comparing in pairs is slow for thousands of ranks, so only the earliest events are compared.
_MAX_FAULTS_OF_A_BURST = 64
_MAX_EARLIER_RIVALS = 200

# A context-switch timeout. A program's bad address can leave a context that never switches out.
_XID_AFTER_PROGRAM_FAULT = "xid-109"
# The driver's clean-up after some other error.
_XID_OF_CLEAN_UP = "xid-45"
_PROGRAM_BUGS = (
    "KeyError",
    "AttributeError",
    "TypeError",
    "NameError",
    "IndexError",
    "ZeroDivisionError",
    "SyntaxError",
)
_WRONG_PATHS = ("FileNotFoundError", "FileExistsError", "IsADirectoryError", "NotADirectoryError")
# A torn read can raise this, but a lost link or a GPU cannot.
_BAD_DATA = "ValueError"


def is_program_bug(job: Timeline, event: Event) -> bool:
    """Whether the event is an exception that no hardware fault can raise, and so ranks as a firm cause."""
    return job.weight(event) == "vague" and _exception_of(event) in _PROGRAM_BUGS


def _exception_of(event: Event) -> str:
    return event.fields.get("exception", "").rstrip(": ")


def is_self_explanatory(job: Timeline, event: Event) -> bool:
    """Whether the program died of an exception that says what went wrong, unlike one that any fault may be behind."""
    is_named = _exception_of(event) in (*_WRONG_PATHS, _BAD_DATA)
    is_specific = event.cause not in ("app.exception", "app.crash", "unknown", None)
    return bool(event.traceback or is_uncaught(event)) and (is_program_bug(job, event) or is_named or is_specific)


# Within one burst of Xids


def burst_leader(job: Timeline, burst: list[Event]) -> Event | None:
    """The Xid from which the rest of a burst follow: its first hardware fault, or else the program's fault."""
    program_faults = [event for event in burst if "per-process" in event.tags and not job.is_node_fault(event)]
    if program_faults:
        first = program_faults[0]
        burst = [event for event in burst if event.name != _XID_AFTER_PROGRAM_FAULT or job.precedes(event, first)]
    strong = [event for event in burst if job.weight(event) != "weak"]
    faults = [event for event in strong if job.is_node_fault(event)][:_MAX_FAULTS_OF_A_BURST]
    if faults:
        faults = [event for event in faults if not any(job.explains(other, event) for other in faults)] or faults
        simultaneous = (event for event in faults if (job.gap(faults[0], event) or 0) <= REPORTING_DELAY)
        return next((event for event in simultaneous if job.weight(event) == "firm"), faults[0])
    return min(
        strong or burst,
        key=lambda event: (job.weight(event) != "firm", event.cause == "unknown", event.name == _XID_OF_CLEAN_UP),
        default=None,
    )


# A metric against another candidate


def outranks_metric(job: Timeline, rival: Event, metric: Event, *, job_failed: bool) -> bool:
    """Whether `rival` is a better cause than a change in a metric. `job_failed` says that the job logged a failure."""
    if "kill" in rival.tags:
        return not job_failed and not job.precedes(metric, rival)
    same_node = rival.node in (None, metric.node)
    if rival.cause == metric.cause and not job.is_node_fault(metric):
        return not rival.from_metrics
    if rival.cause == metric.cause and same_node:
        return False
    if job.weight(metric) != "weak":
        is_firm_line = not rival.from_metrics and (job.weight(rival) == "firm" or is_program_bug(job, rival))
        # A lost node makes its peers raise almost any exception, but not one that shows a bug in the program.
        is_explained = job.explains(metric, rival) and not is_program_bug(job, rival)
        return is_firm_line and not is_explained and not job.precedes(metric, rival)
    if job.weight(rival) == "weak" and rival.from_job and rival.cause != "unknown":
        return False
    if rival.cause == "app.hang":
        return not same_node
    return job.weight(rival) == "firm" or not job.explains(metric, rival)


# A fault against the node that the other ranks waited for


def loses_to_awaited_node(job: Timeline, fault: Event, *, has_firm_fault: bool) -> bool:
    """Whether a fault on another node is ruled out. `has_firm_fault` says that the awaited node shows one itself."""
    # One end of an NVLink may report what broke at the other end, so the NVLink rules decide between such faults.
    return job.weight(fault) != "firm" or (has_firm_fault and job.component_of(fault) != "nvlink")


# A fault against an error that it can produce


def is_deeper_fault(job: Timeline, fault: Event, effect: Event) -> bool:
    """Whether `effect` counts as a consequence of `fault`."""
    if job.weight(fault) == "weak" and not _weak_fault_may_explain(job, fault, effect):
        return False
    # A preemption's grace time begins with a plain cancellation of the steps.
    return can_produce(job, fault, effect) or ("step" in effect.tags and "kill" in fault.tags)


def can_produce(job: Timeline, fault: Event, effect: Event) -> bool:
    """Like `Timeline.explains`. But what a system log shows cannot give a program a bug or a wrong path."""
    if not job.explains(fault, effect):
        return False
    if fault.from_job or effect.cause != "app.exception" or not is_self_explanatory(job, effect):
        return True
    # Only a file system that has gone altogether takes its paths with it.
    if _exception_of(effect) == _BAD_DATA or ("unmounted" in fault.tags and _exception_of(effect) in _WRONG_PATHS):
        return True
    return job.reaches(fault.cause or "", effect) != ["process"]


def _weak_fault_may_explain(job: Timeline, fault: Event, effect: Event) -> bool:
    if job.causes[fault.cause or ""].sub_domain == "application":
        return False
    if job.weight(effect) == "firm" and effect.cause != "app.hang":
        return False
    # A library that gives up at start-up raises its own error, so another exception is not the result of its retries.
    if "start-up" in fault.tags and "exception" in effect.tags:
        return False
    # A system log's line may be about any process, so it explains nothing that only the same process could suffer.
    if not fault.from_job and effect.from_job and job.reaches(fault.cause or "", effect) == ["process"]:
        return False
    is_hang_elsewhere = effect.cause == "app.hang" and effect.node not in (None, fault.node)
    return not (is_hang_elsewhere and job.is_node_fault(fault))


# A fault against the scheduler's kill


def outranks_kill(job: Timeline, fault: Event, kill: Event, *, silence: float | None, job_failed: bool) -> bool:
    """Whether the fault had stopped the job before the kill. `silence` is from `FailureWindow.silence_before`."""
    weight = job.weight(fault)
    if weight == "weak":
        return bool(silence or job_failed) and not job.precedes(kill, fault)
    if job_failed or silence or "step" in kill.tags or "record" in fault.tags:
        return True
    if job.precedes(fault, kill):
        return weight == "firm" or is_uncaught(fault) or silence is None
    # Nothing orders the two, so the fault wins only if the job never showed progress.
    return weight == "firm" and not job.progress


# Among faults of which none explains another


def first_faults(job: Timeline, candidates: list[Event]) -> list[Event]:
    """The earliest of the candidates, which must be in order. Those that nothing separates are all returned."""
    strong = [event for event in candidates if job.weight(event) != "weak"] or candidates
    repeats = group_by(strong, lambda event: (*incident_key(job, event), event.name, event.source.log))
    rivals = [events[0] for events in repeats.values()]
    earlier = rivals[:_MAX_EARLIER_RIVALS]
    earliest = [event for event in rivals if not any(job.precedes(other, event) for other in earlier)]
    return _break_tie(job, earliest or rivals)


def incident_key(job: Timeline, event: Event) -> tuple[object, ...]:
    """Events with the same key win or lose together: one fault of one node, or one error on many ranks."""
    if job.is_node_fault(event) and not event.from_job:
        return event.cause, event.node
    return event.cause, event.fields.get("exception") if event.cause == "app.exception" else None


def _break_tie(job: Timeline, tied: list[Event]) -> list[Event]:
    def weakness(event: Event) -> tuple[bool, int, bool]:
        is_undated = not event.from_job and "record" not in event.tags and event.last.estimate is None
        weight = 0 if is_program_bug(job, event) else WEIGHT_ORDER[job.weight(event)]
        return is_undated and job.has_job_log, weight, event.cause == "unknown"

    best = min(map(weakness, tied), default=None)
    tied = [event for event in tied if weakness(event) == best]
    if len({event.cause for event in tied}) < 2:
        return tied
    # A node's system log knows more about that node than a program does.
    nodes = {event.node for event in tied} - {None}
    if len(nodes) <= 1 and all(map(job.is_node_fault, tied)):
        return [min(tied, key=lambda event: event.from_job)]
    if all(event.from_job for event in tied):
        tied = [event for event in tied if not is_program_bug(job, event)] or tied
    if all(event.from_job for event in tied) and len({event.source.log for event in tied}) == 1:
        return [min(tied, key=lambda event: job.onset(event).line)]
    # Any specific cause says more than a generic exception does.
    return [event for event in tied if event.cause != "app.exception" or is_program_bug(job, event)] or tied
