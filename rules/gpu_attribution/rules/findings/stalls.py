"""Decides whether a running job has stalled, by comparing its silence with how often it usually reports progress."""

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
from gpu_attribution.rules.correlation.failure_window import failure_window
from gpu_attribution.rules.findings.steps import training_steps
from gpu_attribution.rules.parsers.last_write import LastWrite

STALLED = "job.stalled"

MIN_STALL_SECONDS = 300
_MIN_MISSED_REPORTS = 5
# A checkpoint or an evaluation may take this many times as long as the longest one before it.
_PAUSE_MARGIN = 2
# Python buffers this much of its output when it prints to a file.
_BUFFER_BYTES = 8192
_NOT_EXECUTING_STATES = ("PENDING", "SUSPENDED", "CONFIGURING")


class _Stall(NamedTuple):
    since: float
    sentence: str


@rule(Phase.ORDER)
def stopped_making_progress(job: Timeline) -> Iterator[Ruling]:
    """A running job has stalled when it has been silent for five minutes, for five of its usual reports,
    and for twice its longest pause."""
    last = None if job.candidates else _last_progress(job)
    if last and (stall := _find_stall(job, last)):
        at = last.at._replace(earliest=stall.since, latest=stall.since)
        basis = Event(Signature(id="progress", pattern="", role="progress"), last.source, at, at)
        reason = "nothing shows why"
        yield derived(basis, reason, name="no-progress", cause="unknown", summary=stall.sentence, weight="weak")


@review
def progress_so_far(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Says since when a running job has made no progress, or else when it last made some."""
    last = _last_progress(job)
    if not last:
        return diagnosis
    stall = _find_stall(job, last)
    if not stall:
        when = f"was logged at {_format_time(last.at.time)}" if last.at.time else "has no date"
        return replace(diagnosis, summary=f"{diagnosis.summary} Its last progress, step {last.step}, {when}.")
    finding = Finding(
        id=STALLED,
        summary=f"The job has logged {stall.sentence}.",
        evidence=(quote(last.source, last.at),),
        fix="Find the rank that the others wait for before you cancel the job: cancelling destroys the evidence.",
        confirm="Run `attribution capture-script` on the job's nodes, to save `py-spy dump` of each rank and NCCL's "
        "RAS report, or have Flight Recorder dumps written through TORCH_NCCL_DEBUG_INFO_PIPE_FILE. Diagnose again.",
    )
    summary = diagnosis.summary if stall.sentence in diagnosis.summary else f"{diagnosis.summary} {finding.summary}"
    findings = (finding, *diagnosis.findings)
    return replace(diagnosis, summary=summary, stalled_since=to_datetime(stall.since), findings=findings)


def has_stalled(job: Timeline) -> bool:
    """Whether the job's progress stopped long before the present or, if the job has ended, before its end."""
    last = _latest_mark(job)
    return bool(last and _find_stall(job, last))


def _last_progress(job: Timeline) -> Progress | None:
    if job.scope.terminal_state != "running" or (job.workload.state or "").upper() in _NOT_EXECUTING_STATES:
        return None
    return _latest_mark(job)


def _latest_mark(job: Timeline) -> Progress | None:
    return max(job.progress, key=lambda mark: (mark.at.earliest or 0, mark.source.part, mark.at.line), default=None)


def _find_stall(job: Timeline, last: Progress) -> _Stall | None:
    # For saved files, the latest line of any log stands for the present.
    now = job.scope.as_of or max((source.last_time or 0 for source in job.sources), default=0)
    if job.workload.end and job.scope.terminal_state != "running":
        now = job.workload.end.timestamp()
    if last.at.time is not None:
        usual_gap, longest_pause = _reporting_gaps(job)
        limit = max(MIN_STALL_SECONDS, _MIN_MISSED_REPORTS * usual_gap, _PAUSE_MARGIN * longest_pause)
        if now - last.at.time <= limit:
            return None
        cadence = f"; it had reported every {duration(usual_gap)}" if usual_gap >= 1 else ""
        return _Stall(last.at.time, f"no progress since {_format_time(last.at.time)}, at step {last.step}{cadence}")
    # An undated step was logged before the next dated line, and before the last write to any log.
    last_write = max((each.content.time for each in job.artifacts(LastWrite)), default=None)
    since = min(filter(None, (last.at.latest, last_write)), default=None)
    if since is None or job.workload.start is None:
        return None
    ran = since - job.workload.start.timestamp()
    usual_gap = ran / max(1, len(training_steps(job)))
    seconds_to_fill_buffer = ran * _BUFFER_BYTES / max(1, last.source.bytes_read)
    buffering = min(ran, _PAUSE_MARGIN * seconds_to_fill_buffer)
    if now - since <= max(MIN_STALL_SECONDS, _MIN_MISSED_REPORTS * usual_gap, buffering):
        return None
    return _Stall(since, f"no progress since {_format_time(since)} or before, at step {last.step}")


def _reporting_gaps(job: Timeline) -> tuple[float, float]:
    """Returns the usual seconds between two progress lines, and the most by which one was ever late."""
    times = failure_window(job).step_times
    gaps = [later - earlier for earlier, later in pairwise(times)]
    if not gaps and job.workload.start:
        gaps = [times[0] - job.workload.start.timestamp()]
    dated_steps = [(step.time, step.number) for step in training_steps(job) if step.time]
    spans = [(end - start, last - first) for (start, first), (end, last) in pairwise(dated_steps)]
    step_seconds = median([seconds / steps for seconds, steps in spans if steps > 0] or [0])
    return median(gaps or [0]), max((seconds - step_seconds * max(0, steps) for seconds, steps in spans), default=0)


def _format_time(time: float) -> str:
    return f"{to_datetime(time):%Y-%m-%d %H:%M:%S} UTC"
