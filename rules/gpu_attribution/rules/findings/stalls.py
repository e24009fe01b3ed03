"""Holds a running job's silence against its own cadence."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine import Diagnosis, Event, Finding, Phase, Progress, Ruling, Timeline, derived, rule
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.findings.steps import training_steps
from gpu_attribution.rules.parsers.last_write import LastWrite

STALLED = "job.stalled"

_SHORTEST_STALL = 300
_MISSED_REPORTS = 5
# A checkpoint or an evaluation may take this many times as long as the longest before it.
_LONGER_PAUSE = 2
# Python holds this much back when it prints to a file.
_BUFFER_BYTES = 8192
_NOT_UNDER_WAY = ("PENDING", "SUSPENDED", "CONFIGURING")


class Stall(NamedTuple):
    last: Progress
    since: float
    sentence: str


@rule(Phase.ORDER)
def stopped_making_progress(job: Timeline) -> Iterator[Ruling]:
    """A running job has stalled when it has been silent for five minutes, for five of its usual reports,
    and for twice its longest pause."""
    if not job.candidates and (stall := _stall(job)):
        at = stall.last.at._replace(earliest=stall.since, latest=stall.since)
        basis = Event(Signature(id="progress", pattern="", role="progress"), stall.last.source, at, at)
        reason = "nothing shows why"
        yield derived(basis, reason, name="no-progress", cause="unknown", summary=stall.sentence, weight="weak")


@review
def progress_so_far(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Says since when a running job has made no progress, or else when it last made some."""
    if not (last := _last_progress(job)):
        return diagnosis
    if not (stall := _stall(job)):
        when = f" was logged at {_stamp(last.at.time)}" if last.at.time else " has no date"
        return replace(diagnosis, summary=f"{diagnosis.summary} Its last progress, step {last.step},{when}.")
    finding = Finding(
        id=STALLED,
        summary=f"The job has logged {stall.sentence}.",
        evidence=(quote(last.source, last.at),),
        fix="Find the rank that the others wait for before you cancel the job: cancelling destroys the evidence.",
        confirm="Run `py-spy dump` on each rank, or have Flight Recorder dumps written by writing to the pipes of "
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE, and diagnose again.",
    )
    summary = diagnosis.summary if stall.sentence in diagnosis.summary else f"{diagnosis.summary} {finding.summary}"
    return replace(
        diagnosis, summary=summary, stalled_since=to_datetime(stall.since), findings=(finding, *diagnosis.findings)
    )


def _last_progress(job: Timeline) -> Progress | None:
    if job.scope.terminal_state != "running" or (job.workload.state or "").upper() in _NOT_UNDER_WAY:
        return None
    return max(job.progress, key=lambda mark: (mark.at.earliest or 0, mark.source.part, mark.at.line), default=None)


def _stall(job: Timeline) -> Stall | None:
    if not (last := _last_progress(job)):
        return None
    # In saved files, the latest line of any log shows that so much time had passed.
    now = job.scope.as_of or max((source.last_time or 0 for source in job.sources), default=0)
    if last.at.time is not None:
        usual, longest = _pauses(job)
        if now - last.at.time <= max(_SHORTEST_STALL, _MISSED_REPORTS * usual, _LONGER_PAUSE * longest):
            return None
        cadence = f"; it had reported every {duration(usual)}" if usual >= 1 else ""
        return Stall(last, last.at.time, f"no progress since {_stamp(last.at.time)}, at step {last.step}{cadence}")
    # An undated step was logged before the next dated line, and before the last write to any log.
    written = max((each.content.time for each in job.artifacts(LastWrite)), default=None)
    since = min(filter(None, (last.at.latest, written)), default=None)
    if since is None or job.workload.start is None:
        return None
    ran = since - job.workload.start.timestamp()
    held_back = ran * _LONGER_PAUSE * _BUFFER_BYTES / max(1, last.source.bytes_read)
    if now - since <= max(_SHORTEST_STALL, _MISSED_REPORTS * ran / _reports(job), min(ran, held_back)):
        return None
    return Stall(last, since, f"no progress since {_stamp(since)} or before, at step {last.step}")


def _pauses(job: Timeline) -> tuple[float, float]:
    """The usual time between two reports, and the longest by which one was late."""
    times = sorted({mark.at.time for mark in job.progress if mark.at.time is not None})
    gaps = [later - earlier for earlier, later in pairwise(times)]
    steps = [step for step in training_steps(job) if step.time]
    spans = [((b.time or 0) - (a.time or 0), b.number - a.number) for a, b in pairwise(steps)]
    pace = median([seconds / count for seconds, count in spans if count > 0] or [0])
    if not gaps and job.workload.start:
        gaps = [times[0] - job.workload.start.timestamp()]
    return median(gaps or [0]), max((seconds - pace * max(0, count) for seconds, count in spans), default=0)


def _reports(job: Timeline) -> int:
    """At least this many were logged."""
    return max(1, len(training_steps(job)))


def _stamp(time: float) -> str:
    return f"{to_datetime(time):%Y-%m-%d %H:%M:%S} UTC"
