"""The faults that an attempt got over without the scheduler: restarts inside the job, and replicas that dropped out."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gpu_attribution.engine import Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK
from gpu_attribution.engine.model.sections.training import Recovery
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.rules.findings.checkpoints import Line, lines_of, tagged
from gpu_attribution.rules.findings.steps import Step, typical_seconds

_REPLICA = {"replica-lost", "replica-back"}
# Of each kind. Thousands of ranks may tell of the same restart.
_MAX_EVENTS_PER_TAG = 200
# A dying job may still flush a step.
_STEPS_THAT_SHOW_LIFE = 2


class Recovered(NamedTuple):
    recovery: Recovery
    # The pause and the steps that were taken again; None if the steps are not dated.
    seconds: float | None


def recoveries_of(job: Timeline, steps: Sequence[Step], succeeded: bool) -> list[Recovered]:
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


def _went_on(line: Line, steps: Sequence[Step], before: int | None, succeeded: bool) -> bool:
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


def _cost(steps: Sequence[Step], before: int, pace: float | None) -> float | None:
    if not (pace and 0 < before < len(steps)):
        return None
    last, first = steps[before - 1], steps[before]
    if not (last.time and first.time) or last.epoch != first.epoch:
        return None
    return max(0, first.time - last.time - (first.number - last.number) * pace)
