"""Gives years to a system log that writes none, from the order of its lines.

Where the date jumps back, as from `Dec 31` to `Jan  1`, the year has turned. Counting those turns orders the log's
stretches, and the whole log is then shifted by as many years as brings it to the job.
"""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from gpu_attribution.engine.extract.logs import Extraction
from gpu_attribution.engine.extract.stamps import JUMP
from gpu_attribution.engine.model.events import Source, Stretch
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import DAY, HOUR, is_yearless

# A fact with this tag shows that a node booted.
BOOT = "boot"
YEAR = 365.25 * DAY
# A quiet node's log may end this long before a job.
_MAX_QUIET_SECONDS = 31 * DAY

# For each part of a log: pairs of a line and the years to add, from that line on, to the times as first read.
Years = dict[Source, list[tuple[int, int]]]
# Each boot that the logs show, with its time.
_Boots = Collection[tuple[Source, float | None]]


class _CountedStretch(NamedTuple):
    source: Source
    stretch: Stretch
    # How often the year has turned above it.
    turns: int


def reference_time(scope: Scope, found: Extraction) -> float:
    """Roughly when the job ran: by its window, else by its progress, else by the latest time that has a year."""
    if bound := scope.workload.end or scope.workload.start:
        return bound.timestamp()
    sources = found.sources
    ends = [time for source in sources for time in (source.first_time, source.last_time) if time is not None]
    times = [*ends, *(event.last.time for event in found.events if event.last.time is not None)]
    for known in ([step.at.time for step in found.progress if step.at.time is not None], times):
        if known and not is_yearless(max(known)):
            return max(known)
    job_ends = [source.last_time for source in sources if source.log_class == "job" and source.last_time is not None]
    near = max(job_ends or [source.last_time for source in sources if source.last_time] or times, default=YEAR)
    # No year is written anywhere. The placeholder is a leap year, so logs that skip 29 February move to the next year.
    dates = (datetime.fromtimestamp(hour * HOUR, UTC) for hour in {time // HOUR for time in times})
    days = {(date.month, date.day) for date in dates}
    skips_leap_day = bool(days) and min(days) < (2, 29) < max(days) and (2, 29) not in days
    return near + YEAR if skips_leap_day else near


def plausible_years(parts: Sequence[Source], opens: float, closes: float, boots: _Boots) -> list[Years]:
    """The choices, likeliest first, for the parts of one log (oldest first) and a job that ran between two times."""
    stretches = [(source, each) for source in parts for each in source.stretches if not each.first.has_year]
    if not stretches:
        return []
    outliers = [each for index, each in enumerate(stretches) if _is_outlier(stretches, index)]
    unset = [each for each in outliers if _has_unset_clock(*each, boots)]
    choices: list[Years] = []
    # A long gap is either a real silence, or comes from a wrong clock or from two logs that were joined.
    for gaps_are_real in (True, False):
        ignored = unset if gaps_are_real else outliers
        counted = _count_turns([each for each in stretches if each not in ignored], gaps_are_real)
        for shift in _year_shifts(counted, opens, closes):
            years: Years = {}
            for source, stretch, turns in counted:
                years.setdefault(source, []).append((stretch.first.line, turns + shift))
            if years not in choices:
                choices.append(years)
    return choices


def _has_unset_clock(source: Source, stretch: Stretch, boots: _Boots) -> bool:
    """A node that boots without the time starts from the epoch, or from some date that it has kept."""
    day = datetime.fromtimestamp(stretch.first.time, source.zone)
    booted = any(log is source and time and abs(time - stretch.first.time) < HOUR for log, time in boots)
    return booted or (day.month, day.day) in ((1, 1), (12, 31))


def _is_outlier(stretches: Sequence[tuple[Source, Stretch]], index: int) -> bool:
    """Whether the log writes a distant date for a short while, and then goes on from where it was."""
    if not 0 < index < len(stretches) - 1:
        return False
    before, middle, after = (stretch for _, stretch in stretches[index - 1 : index + 2])
    is_distant = abs(middle.first.time - before.last.time) > JUMP
    resumes = -HOUR <= after.first.time - before.last.time < JUMP
    return is_distant and resumes and middle.last.time - middle.first.time < DAY


def _count_turns(stretches: Sequence[tuple[Source, Stretch]], gaps_are_real: bool) -> list[_CountedStretch]:
    counted: list[_CountedStretch] = []
    for source, stretch in stretches:
        turns = 0
        if counted:
            before = counted[-1].stretch.last
            step = stretch.first.time - before.time
            # By default the shorter way around the year is taken, which suits two hosts' logs one after the other.
            turns = counted[-1].turns - round(step / YEAR)
            # One host's log only goes forward, even if that means over six months of silence.
            goes_back = -YEAR / 2 <= step < -JUMP or YEAR / 2 < step < YEAR - JUMP
            if goes_back and gaps_are_real and before.host == stretch.first.host:
                turns += 1
        counted.append(_CountedStretch(source, stretch, turns))
    return counted


def _year_shifts(counted: Sequence[_CountedStretch], opens: float, closes: float) -> list[int]:
    """A log is saved after its job. So if it passes the job's date in several years, the last is the job's."""
    times = [stamp.time + each.turns * YEAR for each in counted for stamp in each.stretch]
    first, last = min(times), max(times)
    nearest = round((closes - last) / YEAR)

    def distance(shift: int) -> float:
        return max(0, first + shift * YEAR - closes - 2 * DAY, opens - last - shift * YEAR - 2 * DAY)

    best = min(range(nearest - 1, nearest + 3), key=distance)
    return [best, best - 1] if distance(best - 1) < _MAX_QUIET_SECONDS else [best]
