"""Recovery, for a whole job: one that succeeded has no root cause."""

from collections.abc import Iterator
from math import inf

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, rule, unrelated, upheld
from gpu_attribution.rules.correlation.recovery import SURVIVED
from gpu_attribution.rules.correlation.signs import set_aside


@rule(Phase.RECOVERY)
def job_succeeded(job: Timeline) -> Iterator[Ruling]:
    """Errors in a job that succeeded are context. With no scheduler state, only the launcher's word shows success."""
    successes = [event for event in job.candidates if event.cause == "none"]
    if job.scope.terminal_state != "pass" and not successes:
        return
    others = [event for event in job.related if event.cause != "none"]
    last_success = {event.source.log: _place(event) for event in sorted(successes, key=_place)}
    unanswered = [event for event in others if _place(event) > last_success.get(event.source.log, (-inf, 0))]
    state = job.scope.terminal_state
    if state == "pass":
        succeeded = job.scope.steps_known or not any(map(_is_a_failed_step, unanswered))
    else:
        # Each worker and each node reports its own success, so no success makes up for a reported failure.
        failed = job.tagged("exit", "kill") or any(_is_failure(job, event) for event in unanswered)
        succeeded = state == "unknown" and bool(successes) and not failed
    if succeeded:
        yield from (upheld(event, "nothing failed after it") for event in successes)
        yield from (set_aside(job, event, "the job succeeded", SURVIVED) for event in others)
    else:
        yield from (unrelated(event, "one part of the job finished, but not all of it") for event in successes)


def _place(event: Event) -> tuple[float, int]:
    return event.source.part, event.last.line


def _is_a_failed_step(event: Event) -> bool:
    """A batch script that ignores its last step's failure still ends as COMPLETED."""
    return "exit" in event.tags and event.from_job


def _is_failure(job: Timeline, event: Event) -> bool:
    return event.from_job and ("timeout" in event.tags or (event.cause is not None and job.weight(event) != "weak"))
