"""Accounts for an attempt's time."""

from collections.abc import Sequence
from dataclasses import replace

from gpu_attribution.engine import Diagnosis, Timeline
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.model.diagnosis import Finding
from gpu_attribution.engine.model.sections.training import Training, is_cut_short
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import duration, plural
from gpu_attribution.rules.findings.steps import Step, steps_of, typical_seconds
from gpu_attribution.rules.findings.training.recoveries import recoveries_of
from gpu_attribution.rules.findings.training.saves import saves_of, stall_of

RECOVERED = "fault.recovered"
_MOST_LISTED, _MOST_QUOTED = 20, 3
_HOW = {"restart": "a restart inside the job", "replica": "going on without a replica"}


@review
def useful_work(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Counts an attempt's checkpoints and the faults that it recovered from, and what share of its time was kept."""
    steps, succeeded = steps_of(job), diagnosis.terminal_state == "pass"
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


def _training_began(steps: Sequence[Step]) -> float | None:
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
