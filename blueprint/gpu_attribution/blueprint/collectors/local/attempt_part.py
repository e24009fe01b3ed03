"""Finds one attempt's part of a log that other attempts, or other jobs, also wrote to."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.local.dated_log import DatedLog, UndatedGap

from gpu_attribution.engine.text.patterns import MASK_DIGITS

_SLURMS_OWN_LINES = re.compile(rb"(?:(?: *\d+: )?(?:srun|slurmstepd)\b.*\n)*")
_NOTICE_OF_A_REQUEUE = re.compile(rb"CANCELLED AT \S+ DUE TO (?:NODE FAILURE|PREEMPTION|JOB REQUEUE)")
_LONGEST_TEARDOWN = 2**20
_LONGEST_FIRST_LINE = 400


class Boundary(NamedTuple):
    """Where one run's lines certainly end, and from where on the next run is given them."""

    end: int
    start: int
    # Whether nothing in the log marks the place, so that the next run is given lines of this one unawares.
    uncertain: bool = False


def seam_at(log: DatedLog, time: float, starts: Sequence[float], appends: bool) -> Boundary:
    """Between what was written before a moment and after it. `starts` are those of all the job's attempts."""
    gap = log.gap_at(time)
    low = gap.before.end if gap.before else 0
    # Dates may be in another zone, so only Slurm's notice of the earlier run's end shows that the log was not emptied.
    if not appends and not _NOTICE_OF_A_REQUEUE.search(log.read(max(0, low - _LONGEST_TEARDOWN), low)):
        return Boundary(0, 0)
    # A batch script begins each run with the same line.
    restarts = _repeats_of_first_line(log, low, gap.after.end if gap.after else log.size, len(starts))
    due = [start for start in starts[1:] if _holds(gap, start)]
    if len(restarts) == len(due) and time in due:
        return Boundary(restarts[due.index(time)], restarts[due.index(time)])
    if gap.before is None:
        return Boundary(0, 0, uncertain=gap.after is None or gap.after.start > 0)
    # The lines in between may be either run's. Given the dated line above them, the engine takes them with doubt.
    teardown = _SLURMS_OWN_LINES.match(
        log.read(low, min(low + _LONGEST_TEARDOWN, gap.after.start if gap.after else log.size))
    )
    return Boundary(low + (teardown.end() if teardown else 0), gap.before.start)


def _holds(gap: UndatedGap, time: float) -> bool:
    return (gap.before is None or gap.before.time < time) and (gap.after is None or time <= gap.after.time)


def _repeats_of_first_line(log: DatedLog, start: int, end: int, most: int) -> list[int]:
    first = log.read(0, _LONGEST_FIRST_LINE).lstrip(b"\n").partition(b"\n")[0].translate(MASK_DIGITS)
    # Several tasks may each print it, one after the other.
    run = re.compile(rb"(?:^" + re.escape(first) + rb".*\n)+", re.MULTILINE)
    found: list[int] = []
    for offset, block in log.blocks(start, end, 2**22) if first.strip() else ():
        found += [offset + hit.start() for hit in run.finditer(block.translate(MASK_DIGITS))]
        if len(found) > most:
            break
    return [offset for offset in found if log.read(0, min(offset, _LONGEST_FIRST_LINE)).strip()]
