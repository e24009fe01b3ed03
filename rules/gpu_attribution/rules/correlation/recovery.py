"""Recovery: an error that the job outlived did not end it."""

import re
from collections import Counter
from collections.abc import Iterator
from math import inf

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, rule, unrelated
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.signs import is_uncaught, set_aside, standing_kills, timeout_of

SURVIVED = "fault.survived"

# A killed job may go on for this long while it saves its state.
_LONGEST_SHUTDOWN = 600
# RDMA retries ride out a shorter outage.
_SHORT_OUTAGE = 30
# Buffers and retries may hide a fault for this long before collectives stop, or before the job shows an error.
_BEFORE_A_STALL = 300
_BEFORE_AN_ERROR = 900
_USUAL_TIMEOUT = 1800
_BOOTING = 300
# A rank that prints more exceptions than one chain holds is catching them.
_LONGEST_CHAIN = 4

_WARNING = re.compile(r"Warning: |(?<![=\w])WARN(?:ING)?\b|(?:^|[\[ ])W(?:\d{3,4})? |\[warning\]")
# NCCL and UCX call their errors warnings.
_LIBRARY_ERROR = re.compile(r"(?:NCCL|UCX|\.(?:cc|cu|h):\d+) +WARN ")
_ROUTINE = re.compile(r"(?<![=\w])(?:INFO|DEBUG)\b")
_OFTEN_OPTIONAL = ("app.environment", "app.exception", "app.launch", "app.checkpoint")


@rule(Phase.RECOVERY)
def survived_errors(job: Timeline) -> Iterator[Ruling]:
    """An error that training outlived did not end the job. Progress after a scheduler's kill is not recovery."""
    if not job.progress:
        return
    last_step = max(mark.at.earliest or 0 for mark in job.progress)
    kills = [kill for kill in standing_kills(job) if last_step <= (kill.last.latest or last_step) + _LONGEST_SHUTDOWN]
    kill, spared = next(iter(kills), None), set(kills)
    restarts = [event for event in job.ever_tagged("exit", "restart") if job.progress_after(event)]
    raised: Counter[int | None] = Counter()
    for event in job.tagged("exception"):
        raised[event.rank] += event.count
    for event in job.related:
        if event in spared or not job.progress_since(event, kill):
            continue
        progress = job.progress_after(event, kill)
        restarted = any(job.logged_before(event, restart) for restart in restarts[-1:])
        # The steps below a dead rank's last words are another rank's, flushed late, unless they go on and on.
        if event.cause and is_uncaught(event) and raised[event.rank] <= _LONGEST_CHAIN and not restarted:
            if progress and (progress.at.earliest or 0) > (event.last.latest or inf) + _LONGEST_SHUTDOWN:
                yield doubtful(event, f"training went on until {progress.when}", weight="weak")
        elif progress:
            yield set_aside(job, event, f"training went on until {progress.when}", SURVIVED)
        elif event.cause == "app.exception":
            yield doubtful(event, "a step was logged after the root line", weight="weak")


@rule(Phase.RECOVERY)
def restarted_since(job: Timeline) -> Iterator[Ruling]:
    """A failure after which the launcher restarted its workers did not end the job, if they then failed another way."""
    restarts = job.ever_tagged("restart")
    if not restarts:
        return
    restart = max(restarts, key=lambda event: event.last.line)
    own = [event for event in job.candidates if event.source is restart.source and job.weight(event) != "weak"]
    later = [event for event in own if event.last.line > restart.last.line and "start-up" not in event.tags][:32]
    for event in own:
        if later and event.last.line < restart.last.line and not any(job.explains(event, other) for other in later):
            yield set_aside(job, event, "the launcher restarted the workers after it", SURVIVED)


@rule(Phase.RECOVERY)
def only_a_warning(job: Timeline) -> Iterator[Ruling]:
    """A program that logs an error as a warning has handled it."""
    for event in job.candidates:
        if not event.from_job or "counts-as-warning" in event.tags:
            continue
        head = event.last.text.partition("Error: ")[0][:240]
        if (_WARNING.search(head) and not _LIBRARY_ERROR.search(head)) or (
            job.weight(event) == "weak" and _ROUTINE.search(head)
        ):
            if event.cause in _OFTEN_OPTIONAL:
                yield unrelated(event, "the program logged it and carried on")
            else:
                yield doubtful(event, "the root line is only a warning", weight="weak")


@rule(Phase.RECOVERY)
def script_went_on(job: Timeline) -> Iterator[Ruling]:
    """A shell goes on after a command that it cannot run; if the program then started, that command did not matter."""
    if not (commands := job.tagged("script-goes-on")):
        return
    last_sign = {
        event.source: event.last.line
        for event in sorted(job.related, key=lambda event: event.last.line)
        if event.from_job and {"exit", "stop", "script-goes-on"}.isdisjoint(event.tags)
    }
    for event in commands:
        if event.last.line < last_sign.get(event.source, 0):
            yield unrelated(event, "the script went on after it")


@rule(Phase.RECOVERY)
def cleared_faults(job: Timeline) -> Iterator[Ruling]:
    """A link or a server that was soon back may not have been missed."""
    recoveries: dict[tuple[str | None, ...], Event] = {}
    for event in job.in_order(job.of_kind(lambda event: event.signature.clears)):
        recoveries.update({(name, *_subject(event)): event for name in event.signature.clears})
    for event in job.candidates if recoveries else ():
        if (back := recoveries.get((event.name, *_subject(event)))) and back.source is event.source:
            outage = (back.last.time or back.last.uptime or 0) - (event.last.time or event.last.uptime or 0)
            if back.last.line > event.last.line and outage < _SHORT_OUTAGE + event.signature.lag:
                yield doubtful(event, f"the fault cleared: {back.summary}", weight="weak")


@rule(Phase.RECOVERY)
def port_was_never_up(job: Timeline) -> Iterator[Ruling]:
    """When its driver loads, an adapter reports each unused port as down or unplugged."""
    probes = {(fact.source, fact.node, fact.device): fact for fact in job.facts if fact.name == "adapter-probed"}
    for event in job.tagged("link") if probes else ():
        if probe := probes.get((event.source, event.node, event.device)):
            delays = (_end(event) - (at.time or at.uptime or 0) for at in probe.occurrences)
            if _end(event) and any(0 <= delay <= _BOOTING for delay in delays):
                yield unrelated(event, "the driver had only just loaded, and was reporting the port's first state")


def _subject(event: Event) -> tuple[str | None, ...]:
    return event.node, event.device or event.fields.get("port")


@rule(Phase.RECOVERY)
def long_before_the_failure(job: Timeline) -> Iterator[Ruling]:
    """A watchdog fires one timeout after the stall began, so the job was still running until then.

    A fault long before that, or long before the job's first error, was survived even if no progress was logged.
    """
    stalls, errors = _failure_times(job) if job.candidates else ([], [])
    for event in job.candidates:
        at = event.last.latest
        if at is None or "kill" in event.tags or (event.from_job and job.weight(event) != "weak"):
            continue
        if stalls and (lead := min(stalls + errors) - at) > _BEFORE_A_STALL:
            yield set_aside(job, event, f"collectives were still completing {duration(lead)} later", SURVIVED)
        elif errors and not stalls and (lead := min(errors) - at) > _BEFORE_AN_ERROR:
            yield doubtful(event, f"the job's first error came {duration(lead)} later", weight="weak")


def _failure_times(job: Timeline) -> tuple[list[float], list[float]]:
    """When the job's timeouts say that it first stalled, and when it first printed another error, if it did."""
    stalls, errors = [], []
    for event in job.related:
        if not event.from_job or "kill" in event.tags or (event.cause and job.weight(event) == "weak"):
            continue
        at = job.onset(event)
        if (estimate := at.estimate) is None:
            continue
        timeout = timeout_of(event) or (_USUAL_TIMEOUT if "timeout" in event.tags else 0)
        if timeout:
            stalls.append((at.earliest or estimate) - timeout)
        else:
            errors.append(estimate - event.signature.lag)
    return sorted(stalls)[:1], sorted(errors)[:1]


@rule(Phase.RECOVERY)
def an_earlier_program(job: Timeline) -> Iterator[Ruling]:
    """With no window, a process fault that is long older than another fault in the log ended some earlier run."""
    if job.workload.start or job.has_job_log:
        return
    faults = job.in_order(event for event in job.candidates if job.weight(event) != "weak")
    latest = max(faults, key=lambda event: (event.last.time or 0, event.last.line), default=None)
    for event in faults:
        age = _end(latest) - _end(event) if latest and event.cause != latest.cause else 0
        if age > _BEFORE_AN_ERROR and "per-process" in event.tags and not job.is_node_fault(event):
            yield unrelated(event, f"it ended a process {duration(age)} before the last fault")


def _end(event: Event) -> float:
    return event.last.time or event.last.uptime or 0
