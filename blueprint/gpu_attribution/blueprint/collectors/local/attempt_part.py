"""Finds one attempt's part of a log file that other attempts, or other jobs, may also have written to."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.local.dated_log import DatedLog
from gpu_attribution.blueprint.core.connectors import Attempt, Request
from gpu_attribution.engine.correlate.tolerances import MAX_ZONE_DIFFERENCE
from gpu_attribution.engine.text.clock import fixed_zone
from gpu_attribution.engine.text.patterns import MASK_DIGITS

_SLURM_LINES = re.compile(rb"(?:(?: *\d+: )?(?:srun|slurmstepd)\b.*\n)*")
_REQUEUE_NOTICE = re.compile(rb"CANCELLED AT \S+ DUE TO (?:NODE FAILURE|PREEMPTION|JOB REQUEUE)")
_MAX_TEARDOWN_BYTES = 2**20
_MAX_FIRST_LINE_BYTES = 400
# A file server's clock may differ from the scheduler's.
CLOCK_SLACK_SECONDS = 60
# The allowance for a job's last write after its end. It is short, since the next job of a chain may start at once.
_LAST_WRITE_SECONDS = 3
_ZONE_STEP_SECONDS = 1800
_MAX_STARTUP_SECONDS = 900
_CANCEL_NOTICE = re.compile(rb"\*\*\* (?:JOB|STEP) (\d+)\S* ON \S+ CANCELLED AT ")
_TAIL_BYTES = 2**20


class LogPart(NamedTuple):
    """The byte range of a file to read."""

    start: int
    end: int
    # Whether its undated lines may be an earlier run's.
    uncertain: bool = False
    timezone: str | None = None
    # Whether another job also wrote to the file.
    shared: bool = False


class Boundary(NamedTuple):
    """The offset at which one run's lines certainly end, and the offset from which the next run is read."""

    end: int
    start: int
    # Whether nothing in the log marks the boundary, so that the next run's part may hold this run's lines.
    uncertain: bool = False


def find_attempt_part(request: Request, path: str, log: DatedLog, modified: float, appends: bool) -> LogPart | str:
    """Returns the attempt's part of a log, or the reason why it has none."""
    attempt, workload = request.attempt, request.workload
    began, starts = request.start.timestamp(), [start.timestamp() for start in attempt.all_starts]
    if modified < began - CLOCK_SLACK_SECONDS:
        return "last written before this attempt began"
    shared = not path_has_job_id(attempt, path)
    if not log.size or log.is_compressed:  # a compressed log cannot be divided
        return LogPart(0, log.size, uncertain=shared or len(starts) > 1)
    zone = None if shared else _infer_zone(log, starts or [began], modified, appends)
    log = log.in_zone(zone) if zone else log

    start, end, uncertain, written_later = 0, log.size, False, False
    if (workload.attempt or 1) > 1 or (shared and appends):
        boundary = _find_boundary(log, began, starts, appends)
        start, uncertain = boundary.start, boundary.uncertain
    if attempt.next_start and modified >= attempt.next_start.timestamp():
        end = _find_boundary(log, attempt.next_start.timestamp(), starts, appends).end
        if end <= start:
            undated = "no line in it tells this attempt's part from the next one's"
            return undated if appends else "the requeue emptied it; submit with --open-mode=append"
    elif shared and workload.end and modified > (ended := workload.end.timestamp() + _LAST_WRITE_SECONDS):
        before, after = log.gap_at(ended)
        written_later = modified > ended + CLOCK_SLACK_SECONDS or after is not None
        if before is None or before.time < began:
            return "written to after the job ended, and no line in it is dated while the job ran"
        if appends:
            end = _find_boundary(log, ended, [began, ended], appends).end
        elif after and after.time > request.end.timestamp():
            end = after.start
    written_before = start > 0 and (workload.attempt or 1) == 1
    by_another = shared and (written_before or written_later or _names_another_job(attempt, log))
    return LogPart(start, end, uncertain, zone, by_another)


def path_has_job_id(attempt: Attempt, path: str) -> bool:
    """Whether a path is specific to the job. An array's id is not enough, since all of its tasks share it."""
    array, _, task = str(attempt.workload.id).partition("_")
    forms = [[array, task]] if task else [[array]]
    forms += [[alias] for alias in attempt.aliases if alias != array]
    patterns = (".*".join(rf"(?<!\d)0*{re.escape(number)}(?!\d)" for number in form) for form in forms)
    return any(re.search(pattern, path) for pattern in patterns)


def _names_another_job(attempt: Attempt, log: DatedLog) -> bool:
    own = {attempt.workload.id, *attempt.aliases}
    cancelled = _CANCEL_NOTICE.findall(log.read(max(0, log.size - _TAIL_BYTES), log.size))
    return any(job.decode() not in own for job in cancelled)


def _infer_zone(log: DatedLog, starts: list[float], modified: float, appends: bool) -> str | None:
    """The log's zone, if the configured one dates it before the job's start or after the file's last write.

    A container often uses UTC on a cluster that does not, so UTC is tried first.
    """

    def fits(candidate: DatedLog, start: float) -> bool:
        first, last = candidate.first_and_last_time()
        if first is None or last is None:
            return True
        return start - CLOCK_SLACK_SECONDS <= first <= last <= modified + CLOCK_SLACK_SECONDS

    if fits(log, starts[0]):
        return None
    writer_start = starts[0] if appends else max([start for start in starts if start <= modified], default=starts[0])
    in_utc = log.in_zone("UTC")
    if fits(in_utc, writer_start):
        return "UTC"
    ahead = (in_utc.first_and_last_time()[0] or writer_start) - writer_start
    offset = (ahead + CLOCK_SLACK_SECONDS) // _ZONE_STEP_SECONDS * _ZONE_STEP_SECONDS
    if abs(offset) > MAX_ZONE_DIFFERENCE / 2 or ahead - offset > _MAX_STARTUP_SECONDS:
        return None
    zone = str(fixed_zone(offset))
    return zone if fits(log.in_zone(zone), writer_start) else None


def _find_boundary(log: DatedLog, time: float, starts: Sequence[float], appends: bool) -> Boundary:
    """The boundary between what was written before `time` and after it. `starts` are those of all attempts."""
    gap = log.gap_at(time)
    low = gap.before.end if gap.before else 0
    # Dates may be in another zone, so only Slurm's notice of the earlier run's end proves that the log was kept.
    if not appends and not _REQUEUE_NOTICE.search(log.read(max(0, low - _MAX_TEARDOWN_BYTES), low)):
        return Boundary(0, 0)
    # A batch script begins each run with the same line.
    restarts = _find_repeats_of_first_line(log, low, gap.after.end if gap.after else log.size, len(starts))
    starts_in_gap = [start for start in starts[1:] if gap.contains(start)]
    if len(restarts) == len(starts_in_gap) and time in starts_in_gap:
        return Boundary(restarts[starts_in_gap.index(time)], restarts[starts_in_gap.index(time)])
    if gap.before is None:
        return Boundary(0, 0, uncertain=gap.after is None or gap.after.start > 0)
    # The undated lines may be either run's. The next run also gets the dated line above, so the engine doubts them.
    high = min(low + _MAX_TEARDOWN_BYTES, gap.after.start if gap.after else log.size)
    teardown = _SLURM_LINES.match(log.read(low, high))
    return Boundary(low + (teardown.end() if teardown else 0), gap.before.start)


def _find_repeats_of_first_line(log: DatedLog, start: int, end: int, max_repeats: int) -> list[int]:
    """The offsets at which the log's first line recurs, with any digits."""
    first = log.read(0, _MAX_FIRST_LINE_BYTES).lstrip(b"\n").partition(b"\n")[0].translate(MASK_DIGITS)
    if not first.strip():
        return []
    # Several tasks may each print the line, one after the other; that counts as one repeat.
    run = re.compile(rb"(?:^" + re.escape(first) + rb".*\n)+", re.MULTILINE)
    found: list[int] = []
    for offset, block in log.blocks(start, end, 2**22):
        found += [offset + hit.start() for hit in run.finditer(block.translate(MASK_DIGITS))]
        if len(found) > max_repeats:
            break
    return [offset for offset in found if log.read(0, min(offset, _MAX_FIRST_LINE_BYTES)).strip()]
