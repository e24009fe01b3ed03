"""An attempt's checkpoints: how many, how far apart, how long each took, and the last."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine import Event, Timeline
from gpu_attribution.engine.extract.folding import MAX_RESUMPTIONS, PAUSE_SECONDS
from gpu_attribution.rules.findings.checkpoints import Line, lines_of, tagged
from gpu_attribution.rules.findings.steps import Step

# Thousands of ranks may tell of the same saves.
_MOST_TELLERS = 32


class Saves(NamedTuple):
    number: int = 0
    # The time of the state that the last one holds.
    last: float | None = None
    interval: float | None = None


def saves_of(job: Timeline, steps: Sequence[Step], succeeded: bool) -> Saves:
    events = sorted(tagged(job, "saved", "saving"), key=lambda event: -event.count)[:_MOST_TELLERS]
    told = [_told_by(job, event, steps, succeeded) for event in events]
    fullest = max(told, key=lambda saves: saves.number, default=Saves())
    return fullest._replace(last=max((saves.last for saves in told if saves.last), default=None))


def stall_of(job: Timeline) -> float | None:
    """The usual time for which one save holds up training."""
    lines = [line for event in tagged(job, "save-time")[:_MOST_TELLERS] for line in lines_of(job, event)]
    seconds = [line.number("seconds") or (line.number("milliseconds") or 0) / 1000 for line in lines]
    return median(seconds) if seconds else None


def _told_by(job: Timeline, event: Event, steps: Sequence[Step], succeeded: bool) -> Saves:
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


def _state_time(line: Line, steps: Sequence[Step]) -> float | None:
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
