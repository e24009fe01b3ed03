"""The lines of a job's own output that training is accounted from, and where they stand among its steps."""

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
from gpu_attribution.rules.findings.steps import TrainingStep, training_steps, typical_seconds


class Line(NamedTuple):
    event: Event
    at: Occurrence

    def number(self, name: str) -> float | None:
        """From this very line: an event keeps only the fields of its first."""
        match = re.search(self.event.signature.pattern.encode(), self.at.raw)
        text = match.groupdict().get(name) if match else None
        return float(text) if text and len(text) < 16 else None

    def steps_before(self, steps: Sequence[TrainingStep]) -> int | None:
        """How many of the steps were logged before it; None if neither a log's order nor a clock tells."""
        source = self.event.source
        if steps and steps[0].source.log == source.log:
            return sum((step.source.part, step.at.line) < (source.part, self.at.line) for step in steps)
        if (time := self.at.estimate) is None or not all(step.at.estimate for step in steps):
            return None
        return sum((step.at.estimate or 0) <= time for step in steps)


def tagged(job: Timeline, *tags: str) -> list[Event]:
    """Whatever the rules made of them."""
    wanted = set(tags)
    facts = (fact for fact in job.facts if not wanted.isdisjoint(fact.tags))
    return job.in_order(event for event in (*facts, *job.ever_tagged(*tags)) if event.from_job)


def lines_of(job: Timeline, event: Event) -> list[Line]:
    """The first, the last, and those after a pause. Which others an event keeps depends on how its log was read."""
    kept = [event.first]
    for at in event.resumed:
        if at.time and at.time - (kept[-1].time or 0) > PAUSE_SECONDS:
            kept.append(at)
    return [Line(event, at) for at in dict.fromkeys((*kept, event.last)) if in_window(at, job.scope)]


# Thousands of ranks may tell of the same saves.
_MOST_TELLERS = 32


class Saves(NamedTuple):
    number: int = 0
    # The time of the state that the last one holds.
    last: float | None = None
    interval: float | None = None


def saves_of(job: Timeline, steps: Sequence[TrainingStep], succeeded: bool) -> Saves:
    events = sorted(tagged(job, "saved", "saving"), key=lambda event: -event.count)[:_MOST_TELLERS]
    told = [_told_by(job, event, steps, succeeded) for event in events]
    fullest = max(told, key=lambda saves: saves.number, default=Saves())
    return fullest._replace(last=max((saves.last for saves in told if saves.last), default=None))


def stall_of(job: Timeline) -> float | None:
    """The usual time for which one save holds up training."""
    lines = [line for event in tagged(job, "save-time")[:_MOST_TELLERS] for line in lines_of(job, event)]
    seconds = [line.number("seconds") or (line.number("milliseconds") or 0) / 1000 for line in lines]
    return median(seconds) if seconds else None


def _told_by(job: Timeline, event: Event, steps: Sequence[TrainingStep], succeeded: bool) -> Saves:
    if not (lines := lines_of(job, event)):
        return Saves()
    times = [time for line in lines if (time := line.at.time or _state_time(line, steps))]
    gaps = [later - earlier for earlier, later in pairwise(times) if later - earlier > PAUSE_SECONDS]
    count = event.count
    if "every-rank" in event.tags:
        # An event keeps the first of its bursts, and the latest few.
        count = round(sum(gaps) / median(gaps)) + 1 if len(gaps) >= MAX_RESUMPTIONS else len(gaps) + 1
    interval = sum(gaps) / (count - 1) if gaps else None
    if "saving" in event.tags and not succeeded and lines[-1].steps_before(steps) in (None, len(steps)):
        # The job may have died while it saved.
        previous = times[-1] - (gaps[-1] if lines[-1].at.time else interval) if interval else None
        return Saves(count - 1, previous, interval)
    return Saves(count, _state_time(lines[-1], steps), interval)


def _state_time(line: Line, steps: Sequence[TrainingStep]) -> float | None:
    """By its step where possible: the line is often undated, and a save in the background is announced late."""
    number, logged_before = line.number("step"), line.steps_before(steps)
    if number is not None and logged_before is not None:
        for before, after in reversed(list(pairwise(steps[: logged_before + 1]))):
            if before.time and after.time and before.number < number <= after.number:
                time = after.time - (after.time - before.time) * (after.number - number) / (
                    after.number - before.number
                )
                return min(time, line.at.time or time)
    return line.at.earliest


_REPLICA = {"replica-lost", "replica-back"}
# Of each kind. Thousands of ranks may tell of the same restart.
_MAX_EVENTS_PER_TAG = 200
# A dying job may still flush a step.
_STEPS_THAT_SHOW_LIFE = 2


class Recovered(NamedTuple):
    recovery: Recovery
    # The pause and the steps that were taken again; None if the steps are not dated.
    seconds: float | None


def recoveries_of(job: Timeline, steps: Sequence[TrainingStep], succeeded: bool) -> list[Recovered]:
    """Signs with no step between them are one recovery, however many nodes or tries it took."""
    signs: dict[Hashable, tuple[int, Line]] = {}
    for tags in (("restart",), ("restarting",), ("replica-lost",), ("replica-back",), ("exit",)):
        for line in (line for event in tagged(job, *tags)[:_MAX_EVENTS_PER_TAG] for line in lines_of(job, event)):
            before = line.steps_before(steps)
            if _went_on(line, steps, before, succeeded):
                placed = before is not None and bool(steps)
                named = line.event.fields.get("left") or line.event.fields.get("step")
                signs.setdefault(before if placed else named, (before or 0, line))
    pace = typical_seconds(steps) if signs else None
    found: list[Recovered] = []
    latest: Line | None = None
    for before, line in sorted(signs.values(), key=lambda sign: (sign[0], sign[1].at.estimate or 0, sign[1].at.line)):
        if not (latest and _same_fault(latest, line)):
            recovery = Recovery(
                kind="restart" if _REPLICA.isdisjoint(line.event.tags) else "replica",
                time=to_datetime(line.at.earliest),
                evidence=quote(line.event.source, line.at),
            )
            found.append(Recovered(recovery, _cost(steps, before, pace)))
        latest = line
    return found


def _went_on(line: Line, steps: Sequence[TrainingStep], before: int | None, succeeded: bool) -> bool:
    if "exit" in line.event.tags:
        # torchrun announces a restart only at the INFO level. Without that, training must be seen to begin again.
        if not before or before == len(steps):
            return False
        last, first = steps[before - 1], steps[before]
        paused = first.time and line.at.earliest and first.time - line.at.earliest > REPORTING_SLACK
        return bool(paused) or (first.position < last.position and len(steps) - before >= _STEPS_THAT_SHOW_LIFE)
    if succeeded or before is None or before == len(steps):
        return succeeded
    dated_later = line.at.time and (steps[before].time or 0) > line.at.time
    return bool(dated_later) or len(steps) - before >= _STEPS_THAT_SHOW_LIFE


def _same_fault(earlier: Line, later: Line) -> bool:
    """A replica that comes back, or its launcher's restart, belongs to the fault that took it out."""
    one, other = earlier.at.earliest, later.at.earliest
    if one and other and abs(other - one) <= REPORTING_SLACK:
        return True
    return "replica-back" in later.event.tags and "replica-back" not in earlier.event.tags


def _cost(steps: Sequence[TrainingStep], before: int, pace: float | None) -> float | None:
    if not (pace and 0 < before < len(steps)):
        return None
    last, first = steps[before - 1], steps[before]
    if not (last.time and first.time) or last.epoch != first.epoch:
        return None
    return max(0, first.time - last.time - (first.number - last.number) * pace)


RECOVERED = "fault.recovered"
_MOST_LISTED, _MOST_QUOTED = 20, 3
_HOW = {"restart": "a restart inside the job", "replica": "going on without a replica"}


@review
def useful_work(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Counts an attempt's checkpoints and the faults that it recovered from, and what share of its time was kept."""
    steps, succeeded = training_steps(job), diagnosis.terminal_state == "pass"
    saves, recovered = saves_of(job, steps, succeeded), recoveries_of(job, steps, succeeded)
    start, end = (time.timestamp() if time else None for time in (diagnosis.workload.start, diagnosis.workload.end))
    costs = [each.seconds for each in recovered if each.seconds is not None]
    training = Training(
        checkpoints=saves.number,
        last_checkpoint_time=to_datetime(saves.last),
        checkpoint_interval_seconds=_rounded(saves.interval),
        checkpoint_stall_seconds=_rounded(stall_of(job), 2) if saves.number else None,
        startup_seconds=_between(start, _training_began(steps)),
        idle_seconds=_between(_next_step_due(job), end),
        unsaved_seconds=_between(saves.last, end),
        recovered=len(recovered),
        recoveries=tuple(each.recovery for each in recovered[-_MOST_LISTED:]),
        recovery_seconds=_rounded(sum(costs)) if costs else None,
    )
    if training == Training():
        return diagnosis
    cut_short = is_cut_short(diagnosis.sub_domain, diagnosis.terminal_state)
    training = replace(training, goodput=_goodput(training, _between(start, end), cut_short))
    if not recovered:
        return replace(diagnosis, training=training)
    findings, fired = (*diagnosis.findings, _finding(training)), (*diagnosis.rules_fired, "useful_work")
    return replace(diagnosis, training=training, findings=findings, rules_fired=fired)


def _training_began(steps: Sequence[TrainingStep]) -> float | None:
    """The first line comes after the steps that it reports on."""
    if not steps or steps[0].time is None:
        return None
    reported = min(steps[0].number, max(1, steps[1].number - steps[0].number)) if len(steps) > 1 else 1
    return steps[0].time - reported * (typical_seconds(steps) or 0)


def _next_step_due(job: Timeline) -> float | None:
    times = sorted({mark.at.time for mark in job.progress if mark.at.time})
    return 2 * times[-1] - times[-2] if len(times) > 1 else None


def _goodput(training: Training, seconds: float | None, cut_short: bool) -> float | None:
    unsaved = training.unsaved_seconds if cut_short else 0
    if not seconds or unsaved is None or training.startup_seconds is None:
        return None
    saving = training.checkpoints * (training.checkpoint_stall_seconds or 0)
    lost = training.startup_seconds + saving + (training.recovery_seconds or 0) + unsaved
    return round(max(0, 1 - lost / seconds), 4)


def _finding(training: Training) -> Finding:
    how = " and ".join(_HOW[kind] for kind in sorted({each.kind for each in training.recoveries}, reverse=True))
    cost = f", which cost {duration(training.recovery_seconds)}" if training.recovery_seconds else ""
    return Finding(
        id=RECOVERED,
        summary=f"the job recovered from {plural(training.recovered, 'fault')} by {how}{cost}",
        evidence=tuple(each.evidence for each in training.recoveries[-_MOST_QUOTED:]),
    )


def _between(earlier: float | None, later: float | None) -> float | None:
    return _rounded(max(0, later - earlier)) if to_datetime(earlier) and earlier and later else None


def _rounded(seconds: float | None, digits: int = 0) -> float | None:
    return None if seconds is None else float(round(seconds, digits))
