"""Accounts for an attempt's time: start-up, checkpoints, recoveries from faults, and the work that was kept."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine import Diagnosis, Event, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK
from gpu_attribution.engine.extract.folding import MAX_RESUMPTIONS, PAUSE_SECONDS
from gpu_attribution.engine.model.diagnosis import Finding
from gpu_attribution.engine.model.events import Occurrence
from gpu_attribution.engine.model.sections import Recovery, Training, is_cut_short
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import duration, plural
from gpu_attribution.rules.correlation.failure_window import failure_window
from gpu_attribution.rules.findings.steps import TrainingStep, median_step_seconds, training_steps

_MAX_RECOVERIES_LISTED, _MAX_RECOVERIES_QUOTED = 20, 3
# Thousands of ranks may log the same checkpoint or restart, so only so many events are read.
_MAX_CHECKPOINT_EVENTS, _MAX_RECOVERY_EVENTS_PER_TAG = 32, 200
_RECOVERY_TAGS = ("restart", "restarting", "replica-lost", "replica-back", "exit")
_REPLICA_TAGS = {"replica-lost", "replica-back"}
# A dying job may still flush one step, so it takes two to show that training went on.
_MIN_STEPS_AFTER_RECOVERY = 2
_RECOVERED_BY = {"restart": "a restart inside the job", "replica": "going on without a replica"}

_Steps = Sequence[TrainingStep]


class _EventLine(NamedTuple):
    """One line of an event."""

    event: Event
    at: Occurrence

    def number(self, name: str) -> float | None:
        """Reads a field from this very line, since an event keeps only the fields of its first line."""
        match = re.search(self.event.signature.pattern.encode(), self.at.raw)
        text = match.groupdict().get(name) if match else None
        return float(text) if text and len(text) < 16 else None

    def count_steps_before(self, steps: _Steps) -> int | None:
        """Returns None if neither the order in a log nor a clock shows which steps came before this line."""
        source, time = self.event.source, self.at.estimate
        if steps and steps[0].source.log == source.log:
            return sum((step.source.part, step.at.line) < (source.part, self.at.line) for step in steps)
        if time is None or not all(step.at.estimate for step in steps):
            return None
        return sum((step.at.estimate or 0) <= time for step in steps)


class _Checkpoints(NamedTuple):
    number: int = 0
    # The time of the training state that the last checkpoint holds.
    last_time: float | None = None
    interval: float | None = None


@review
def useful_work(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Counts an attempt's checkpoints and the faults that it recovered from, and what share of its time was kept."""
    steps, succeeded = training_steps(job), diagnosis.terminal_state == "pass"
    checkpoints, recoveries = _find_checkpoints(job, steps, succeeded), _find_recoveries(job, steps, succeeded)
    start, end = (time.timestamp() if time else None for time in (diagnosis.workload.start, diagnosis.workload.end))
    costs = [seconds for _, seconds in recoveries if seconds is not None]
    training = Training(
        checkpoints=checkpoints.number,
        last_checkpoint_time=to_datetime(checkpoints.last_time),
        checkpoint_interval_seconds=_rounded(checkpoints.interval),
        checkpoint_stall_seconds=_rounded(_checkpoint_stall(job), 2) if checkpoints.number else None,
        startup_seconds=_seconds_between(start, _training_start(steps)),
        idle_seconds=_seconds_between(_next_step_due(job), end),
        unsaved_seconds=_seconds_between(checkpoints.last_time, end),
        recovered=len(recoveries),
        recoveries=tuple(recovery for recovery, _ in recoveries[-_MAX_RECOVERIES_LISTED:]),
        recovery_seconds=_rounded(sum(costs)) if costs else None,
    )
    if training == Training():
        return diagnosis
    cut_short = is_cut_short(diagnosis.sub_domain, diagnosis.terminal_state)
    training = replace(training, goodput=_goodput(training, _seconds_between(start, end), cut_short))
    if not recoveries:
        return replace(diagnosis, training=training)
    findings, fired = (*diagnosis.findings, _recovery_finding(training)), (*diagnosis.rules_fired, "useful_work")
    return replace(diagnosis, training=training, findings=findings, rules_fired=fired)


def _training_start(steps: _Steps) -> float | None:
    """Training began before the first progress line, by the time of the steps that the line reports on."""
    if not steps or steps[0].time is None:
        return None
    reported = min(steps[0].number, max(1, steps[1].number - steps[0].number)) if len(steps) > 1 else 1
    return steps[0].time - reported * (median_step_seconds(steps) or 0)


def _next_step_due(job: Timeline) -> float | None:
    times = failure_window(job).step_times
    return 2 * times[-1] - times[-2] if len(times) > 1 else None


def _goodput(training: Training, seconds: float | None, cut_short: bool) -> float | None:
    unsaved = training.unsaved_seconds if cut_short else 0
    if not seconds or unsaved is None or training.startup_seconds is None:
        return None
    saving = training.checkpoints * (training.checkpoint_stall_seconds or 0)
    lost = training.startup_seconds + saving + (training.recovery_seconds or 0) + unsaved
    return round(max(0, 1 - lost / seconds), 4)


def _recovery_finding(training: Training) -> Finding:
    kinds = {each.kind for each in training.recoveries}
    how = " and ".join(words for kind, words in _RECOVERED_BY.items() if kind in kinds)
    cost = f", which cost {duration(training.recovery_seconds)}" if training.recovery_seconds else ""
    return Finding(
        id="fault.recovered",
        summary=f"the job recovered from {plural(training.recovered, 'fault')} by {how}{cost}",
        evidence=tuple(each.evidence for each in training.recoveries[-_MAX_RECOVERIES_QUOTED:]),
    )


def _find_checkpoints(job: Timeline, steps: _Steps, succeeded: bool) -> _Checkpoints:
    events = sorted(_job_events(job, "saved", "saving"), key=lambda event: -event.count)[:_MAX_CHECKPOINT_EVENTS]
    by_event = [_checkpoints_in_event(job, event, steps, succeeded) for event in events]
    fullest = max(by_event, key=lambda each: each.number, default=_Checkpoints())
    return fullest._replace(last_time=max((each.last_time for each in by_event if each.last_time), default=None))


def _checkpoints_in_event(job: Timeline, event: Event, steps: _Steps, succeeded: bool) -> _Checkpoints:
    lines = _event_lines(job, event)
    if not lines:
        return _Checkpoints()
    times = list(filter(None, (line.at.time or _saved_state_time(line, steps) for line in lines)))
    gaps = [later - earlier for earlier, later in pairwise(times) if later - earlier > PAUSE_SECONDS]
    count = event.count
    if "every-rank" in event.tags:
        # Every rank logs each save, so bursts of lines are counted. An event keeps only its first and latest few.
        count = round(sum(gaps) / median(gaps)) + 1 if len(gaps) >= MAX_RESUMPTIONS else len(gaps) + 1
    interval = sum(gaps) / (count - 1) if gaps else None
    if "saving" in event.tags and not succeeded and lines[-1].count_steps_before(steps) in (None, len(steps)):
        # The job may have died during its last save, so only the one before counts.
        last_gap = gaps[-1] if gaps and lines[-1].at.time else interval
        return _Checkpoints(count - 1, times[-1] - last_gap if last_gap else None, interval)
    return _Checkpoints(count, _saved_state_time(lines[-1], steps), interval)


def _saved_state_time(line: _EventLine, steps: _Steps) -> float | None:
    """Dates a checkpoint by its step if it can: the line is often undated, and a background save is logged late."""
    number, steps_before = line.number("step"), line.count_steps_before(steps)
    if number is not None and steps_before is not None:
        for before, after in reversed(list(pairwise(steps[: steps_before + 1]))):
            if before.time and after.time and before.number < number <= after.number:
                seconds_early = (after.time - before.time) * (after.number - number) / (after.number - before.number)
                time = after.time - seconds_early
                return min(time, line.at.time or time)
    return line.at.earliest


def _checkpoint_stall(job: Timeline) -> float | None:
    """The median seconds for which one checkpoint holds up training."""
    events = _job_events(job, "save-time")[:_MAX_CHECKPOINT_EVENTS]
    lines = [line for event in events for line in _event_lines(job, event)]
    seconds = [line.number("seconds") or (line.number("milliseconds") or 0) / 1000 for line in lines]
    return median(seconds) if seconds else None


def _find_recoveries(job: Timeline, steps: _Steps, succeeded: bool) -> list[tuple[Recovery, float | None]]:
    """Finds the restarts inside the job and the replicas that dropped out, each with the seconds that it cost.

    Lines with no step between them are one recovery, however many nodes or tries it took.
    """
    signs: dict[Hashable, tuple[int, _EventLine]] = {}
    for tag in _RECOVERY_TAGS:
        for event in _job_events(job, tag)[:_MAX_RECOVERY_EVENTS_PER_TAG]:
            for line in _event_lines(job, event):
                before = line.count_steps_before(steps)
                if _training_went_on(line, steps, before, succeeded):
                    counter = event.fields.get("left") or event.fields.get("step")
                    key = before if steps and before is not None else counter
                    signs.setdefault(key, (before or 0, line))
    step_seconds = median_step_seconds(steps) if signs else None
    recoveries = []
    previous: _EventLine | None = None
    for before, line in sorted(signs.values(), key=lambda sign: (sign[0], sign[1].at.estimate or 0, sign[1].at.line)):
        if not (previous and _is_same_fault(previous, line)):
            recovery = Recovery(
                kind="restart" if _REPLICA_TAGS.isdisjoint(line.event.tags) else "replica",
                time=to_datetime(line.at.earliest),
                evidence=quote(line.event.source, line.at),
            )
            recoveries.append((recovery, _recovery_seconds(steps, before, step_seconds)))
        previous = line
    return recoveries


def _training_went_on(line: _EventLine, steps: _Steps, before: int | None, succeeded: bool) -> bool:
    """`before` is the number of steps that were logged before the line."""
    if "exit" in line.event.tags:
        # torchrun announces a restart only at the INFO level. Without that, training must be seen to begin again.
        if not before or before == len(steps):
            return False
        last, first = steps[before - 1], steps[before]
        paused = first.time and line.at.earliest and first.time - line.at.earliest > REPORTING_SLACK
        return bool(paused) or (first.position < last.position and len(steps) - before >= _MIN_STEPS_AFTER_RECOVERY)
    if succeeded or before is None or before == len(steps):
        return succeeded
    dated_later = line.at.time and (steps[before].time or 0) > line.at.time
    return bool(dated_later) or len(steps) - before >= _MIN_STEPS_AFTER_RECOVERY


def _is_same_fault(earlier: _EventLine, later: _EventLine) -> bool:
    """A replica's return, or its launcher's restart, belongs to the fault that took the replica out."""
    one, other = earlier.at.earliest, later.at.earliest
    if one and other and abs(other - one) <= REPORTING_SLACK:
        return True
    return "replica-back" in later.event.tags and "replica-back" not in earlier.event.tags


def _recovery_seconds(steps: _Steps, before: int, step_seconds: float | None) -> float | None:
    """The time of the pause plus that of the steps which were repeated, or None if the steps are undated."""
    if not (step_seconds and 0 < before < len(steps)):
        return None
    last, first = steps[before - 1], steps[before]
    if not (last.time and first.time) or last.epoch != first.epoch:
        return None
    return max(0, first.time - last.time - (first.number - last.number) * step_seconds)


def _job_events(job: Timeline, *tags: str) -> list[Event]:
    """The facts and events of the job's own output that have one of the tags, however the rules judged them."""
    wanted = set(tags)
    facts = (fact for fact in job.facts if not wanted.isdisjoint(fact.tags))
    return job.in_order(event for event in (*facts, *job.ever_tagged(*tags)) if event.from_job)


def _event_lines(job: Timeline, event: Event) -> list[_EventLine]:
    """The event's first and last lines, and those after a pause. Which others it has depends on how a log was read."""
    kept = [event.first]
    for at in event.resumed:
        if at.time and at.time - (kept[-1].time or 0) > PAUSE_SECONDS:
            kept.append(at)
    return [_EventLine(event, at) for at in dict.fromkeys((*kept, event.last)) if in_window(at, job.scope)]


def _seconds_between(earlier: float | None, later: float | None) -> float | None:
    return _rounded(max(0, later - earlier)) if to_datetime(earlier) and earlier and later else None


def _rounded(seconds: float | None, digits: int = 0) -> float | None:
    return None if seconds is None else float(round(seconds, digits))
