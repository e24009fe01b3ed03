"""Finds one attempt's part of a log that other attempts, or other jobs, also wrote to."""

import re
from collections.abc import Sequence
from datetime import timedelta, timezone
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.local.dated_log import DatedLog, UndatedGap
from gpu_attribution.blueprint.core.connectors import Attempt, Request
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


# A file server's clock may differ from the scheduler's.
_CLOCK_SLACK = 60
# A job writes nothing once it has ended, and the next of a chain may start at once.
_LAST_WRITE = 3
_ZONE_STEP = 1800
_WIDEST_ZONE_GAP = 26 * 3600
_LONGEST_START = 900
_NOTICE_OF_SLURM = re.compile(rb"\*\*\* (?:JOB|STEP) (\d+)\S* ON \S+ CANCELLED AT ")
_TAIL = 2**20


class LogPart(NamedTuple):
    start: int
    end: int
    # Its undated lines may be an earlier run's.
    uncertain: bool = False
    timezone: str | None = None
    # Another job wrote to the file too.
    shared: bool = False


def own_part(request: Request, path: str, log: DatedLog, modified: float, appends: bool) -> LogPart | str:
    """The attempt's part, or the reason that there is none."""
    attempt, workload = request.attempt, request.workload
    began, starts = request.start.timestamp(), [start.timestamp() for start in attempt.all_starts]
    if modified < began - _CLOCK_SLACK:
        return "last written before this attempt began"
    shared = not names_the_job(attempt, path)
    if not log.size or log.is_packed:  # a packed log cannot be divided
        return LogPart(0, log.size, uncertain=shared or len(starts) > 1)
    zone = None if shared else _other_zone(log, starts or [began], modified, appends)
    log = log.in_zone(zone) if zone else log

    start, end, uncertain, written_later = 0, log.size, False, False
    if (workload.attempt or 1) > 1 or (shared and appends):
        seam = seam_at(log, began, starts, appends)
        start, uncertain = seam.start, seam.uncertain
    if attempt.next_start and modified >= attempt.next_start.timestamp():
        end = seam_at(log, attempt.next_start.timestamp(), starts, appends).end
        if end <= start:
            undated = "no line in it tells this attempt's part from the next one's"
            return undated if appends else "the requeue emptied it; submit with --open-mode=append"
    elif shared and workload.end and modified > (ended := workload.end.timestamp() + _LAST_WRITE):
        before, after = log.gap_at(ended)
        written_later = modified > ended + _CLOCK_SLACK or after is not None
        if before is None or before.time < began:
            return "written to after the job ended, and no line in it is dated while the job ran"
        if appends:
            end = seam_at(log, ended, [began, ended], appends).end
        elif after and after.time > request.end.timestamp():
            end = after.start
    written_before = start > 0 and (workload.attempt or 1) == 1
    by_another = shared and (written_before or written_later or _names_another_job(attempt, log))
    return LogPart(start, end, uncertain, zone, by_another)


def _names_another_job(attempt: Attempt, log: DatedLog) -> bool:
    own = {attempt.workload.id, *attempt.aliases}
    return any(
        job.decode() not in own for job in _NOTICE_OF_SLURM.findall(log.read(max(0, log.size - _TAIL), log.size))
    )


def names_the_job(attempt: Attempt, path: str) -> bool:
    """An array's id is common to all its tasks, and is also the raw id of the last."""
    array, _, task = str(attempt.workload.id).partition("_")
    forms = [[array, task]] if task else [[array]]
    forms += [[alias] for alias in attempt.aliases if alias != array]
    patterns = (".*".join(rf"(?<!\d)0*{re.escape(number)}(?!\d)" for number in form) for form in forms)
    return any(re.search(pattern, path) for pattern in patterns)


def _other_zone(log: DatedLog, starts: list[float], modified: float, appends: bool) -> str | None:
    """A container often keeps UTC on a cluster that does not. No log is dated before its job or after its own file."""

    def fits(candidate: DatedLog, start: float) -> bool:
        first, last = candidate.first_and_last_time()
        return first is None or last is None or start - _CLOCK_SLACK <= first <= last <= modified + _CLOCK_SLACK

    if fits(log, starts[0]):
        return None
    writer = starts[0] if appends else max([start for start in starts if start <= modified], default=starts[0])
    in_utc = log.in_zone("UTC")
    if fits(in_utc, writer):
        return "UTC"
    ahead = (in_utc.first_and_last_time()[0] or writer) - writer
    offset = (ahead + _CLOCK_SLACK) // _ZONE_STEP * _ZONE_STEP
    if abs(offset) > _WIDEST_ZONE_GAP / 2 or ahead - offset > _LONGEST_START:
        return None
    zone = str(timezone(timedelta(seconds=offset)))
    return zone if fits(log.in_zone(zone), writer) else None
