"""Gives years to a system log that writes none, from the order of its lines."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from gpu_attribution.engine.extract.stamps import JUMP
from gpu_attribution.engine.model.events import Event, Progress, Source, Stretch
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import DAY, HOUR, is_yearless

# A fact with this tag shows that a node booted.
BOOT = "boot"
YEAR = 365.25 * DAY
# A quiet node's log may end this long before a job.
_QUIET = 31 * DAY

# For each part of a log: from which line on to add how many years to its times as they were first read.
Years = dict[Source, list[tuple[int, int]]]


class _Placed(NamedTuple):
    source: Source
    stretch: Stretch
    # How often the year has turned above it.
    turns: int


def reference_time(
    scope: Scope, sources: Sequence[Source], events: Sequence[Event], progress: Sequence[Progress]
) -> float:
    """When the job ran, roughly: by its window, else by its progress, else by the latest time that has a year."""
    if bound := scope.workload.end or scope.workload.start:
        return bound.timestamp()
    ends = [time for source in sources for time in (source.first_time, source.last_time) if time is not None]
    times = [*ends, *(event.last.time for event in events if event.last.time is not None)]
    for known in ([mark.at.time for mark in progress if mark.at.time is not None], times):
        if known and not is_yearless(max(known)):
            return max(known)
    of_the_job = [source.last_time for source in sources if source.log_class == "job" and source.last_time is not None]
    near = max(of_the_job or [source.last_time for source in sources if source.last_time] or times, default=YEAR)
    # No year is written anywhere. The placeholder is a leap year, which only a line of 29 February bears out.
    days = {
        (day.month, day.day)
        for day in (datetime.fromtimestamp(time, UTC) for time in {t // HOUR * HOUR for t in times})
    }
    spans_the_leap_day = bool(days) and min(days) < (2, 29) < max(days) and (2, 29) not in days
    return near + YEAR if spans_the_leap_day else near


def plausible_years(
    parts: Sequence[Source], opens: float, closes: float, boots: Collection[tuple[Source, float | None]]
) -> list[Years]:
    """For the parts of one log, oldest first, and a job that ran between two times. The likeliest answer is first.

    `boots` are the times at which the logs show one.
    """
    stretches = [(source, each) for source in parts for each in source.stretches if not each.first.has_year]
    detours = [each for index, each in enumerate(stretches) if _is_a_detour(stretches, index)]
    unset = [each for each in detours if _is_of_an_unset_clock(*each, boots)]
    answers: list[Years] = []
    for silences_are_real in (True, False) if stretches else ():
        left_out = unset if silences_are_real else detours
        placed = _count_turns([each for each in stretches if each not in left_out], silences_are_real)
        for shift in _shifts(placed, opens, closes):
            years: Years = {}
            for source, stretch, turns in placed:
                years.setdefault(source, []).append((stretch.first.line, turns + shift))
            answers += [] if years in answers else [years]
    return answers


def _is_of_an_unset_clock(source: Source, stretch: Stretch, boots: Collection[tuple[Source, float | None]]) -> bool:
    """A node that boots with no time starts from the epoch, or from some date that it has kept."""
    day = datetime.fromtimestamp(stretch.first.time, source.zone)
    booted = any(log is source and time and abs(time - stretch.first.time) < HOUR for log, time in boots)
    return booted or (day.month, day.day) in ((1, 1), (12, 31))


def _is_a_detour(stretches: Sequence[tuple[Source, Stretch]], index: int) -> bool:
    """Whether the log writes a far date for a short while, and then goes on from where it was."""
    if not 0 < index < len(stretches) - 1:
        return False
    before, own, after = (stretch for _, stretch in stretches[index - 1 : index + 2])
    away, resumes = abs(own.first.time - before.last.time) > JUMP, -HOUR <= after.first.time - before.last.time < JUMP
    return away and resumes and own.last.time - own.first.time < DAY


def _count_turns(stretches: Sequence[tuple[Source, Stretch]], silences_are_real: bool) -> list[_Placed]:
    """A date that jumps back is a new year's. If that means over six months of silence, it may be two logs joined."""
    placed: list[_Placed] = []
    for source, stretch in stretches:
        turns = 0
        if placed:
            before, turns = placed[-1].stretch.last, placed[-1].turns
            step = stretch.first.time - before.time
            # The nearer way round the year is taken, as between the logs of two hosts that follow one another.
            turns -= round(step / YEAR)
            if before.host == stretch.first.host and silences_are_real:
                turns += -YEAR / 2 <= step < -JUMP or YEAR / 2 < step < YEAR - JUMP
        placed.append(_Placed(source, stretch, turns))
    return placed


def _shifts(placed: Sequence[_Placed], opens: float, closes: float) -> list[int]:
    """A log is saved after its job. Of several passes through the job's date, the last is therefore the job's."""
    times = [stamp.time + each.turns * YEAR for each in placed for stamp in each.stretch]
    first, last = min(times), max(times)
    nearest = round((closes - last) / YEAR)

    def distance(shift: int) -> float:
        return max(0, first + shift * YEAR - closes - 2 * DAY, opens - last - shift * YEAR - 2 * DAY)

    best = min(range(nearest - 1, nearest + 3), key=distance)
    return [best, best - 1] if distance(best - 1) < _QUIET else [best]
