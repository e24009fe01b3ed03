"""Decides whether the job succeeded: it reached its last step or a closing line, and no rank failed.

The weight of a success's signature says who speaks. firm: a framework or a launcher, which prints it only after the
work. vague: the program, in its own words. weak: the batch script or the scheduler, which say so whatever happened.
"""

from collections.abc import Iterator

from gpu_attribution.engine import (
    Event,
    Phase,
    Progress,
    Ruling,
    Timeline,
    derived,
    doubtful,
    noted,
    rule,
    unrelated,
    upheld,
)
from gpu_attribution.rules.correlation.common import (
    MAX_CLOSING_LINES,
    SURVIVED,
    dismiss,
    ends_a_process,
    event_at,
    position,
    starts_again,
)
from gpu_attribution.rules.correlation.last_step import Work, is_about_to_work

BAD_RESULT = "job.bad_result"

# A script that runs a program several times repeats the program's closing line, and a few lines below it.
_MAX_LINES_AFTER_CLOSING = 2


@rule(Phase.RECOVERY)
def job_succeeded(job: Timeline) -> Iterator[Ruling]:
    """A job that reached its last step or a closing line, with no rank failing, has no cause. Neither a script's last
    words nor exit code 0 undo an uncaught exception."""
    state = job.scope.terminal_state
    closings = [event for event in job.candidates if event.cause == "none"]
    others = [event for event in job.related if event.cause != "none"]
    final: list[Event] = []
    last_step = None
    if state in ("pass", "unknown"):
        work = Work(job)
        final = _final_closings(job, closings, work)
        last_step = work.last_step if work.last_step and not starts_again(job, work.last_step) else None
    if state == "pass":
        succeeded = not any(_is_failure_despite_exit_code(job, event) for event in others)
    else:
        succeeded = bool(final or last_step) and not _has_failed(job, others, final, last_step)
    if not succeeded:
        for event in closings:
            is_routine = job.weight(event) == "weak"
            yield unrelated(event, "a failed job prints it too" if is_routine else "only a part of the job finished")
        return
    final_set = set(final)
    yield from (upheld(event, "nothing failed after it") for event in final)
    yield from (unrelated(event, "the job went on after it") for event in closings if event not in final_set)
    yield from (dismiss(job, event, "the job succeeded", SURVIVED) for event in others)
    for event in job.of_kind(lambda event: event.cause == "app.numerics"):
        if not job.progress_after(event):
            yield noted(
                event, f"The job finished, but its result may be worthless: {event.summary}.", finding=BAD_RESULT
            )
    if state == "pass":
        return
    roots = list(final)
    if last_step and all(job.weight(event) == "weak" for event in final):
        basis = event_at(last_step.source, last_step.at)
        ruling = derived(basis, "nothing failed after it", name="last-step", cause="none", summary="the last step")
        roots.append(ruling.event)
        yield ruling
    if doubt := _doubt_about(job, final, last_step):
        yield from (doubtful(event, doubt) for event in roots)


def _doubt_about(job: Timeline, closings: list[Event], last_step: Progress | None) -> str | None:
    raised = (
        each for each in job.events if each.traceback or ("exception" in each.tags and job.weight(each) != "weak")
    )
    if any(not each.traceback or each.traceback.fate != "shutdown" for each in raised):
        return "the log also holds a traceback, which the job seems to have got over"
    if last_step and all("results" in event.tags for event in closings):
        return "the log shows the last step, but no closing line"
    if not last_step and all(job.weight(event) != "firm" for event in closings):
        return "only the program's or its script's own words say so"
    return None


def _is_failure_despite_exit_code(job: Timeline, event: Event) -> bool:
    # In a log that another job wrote to as well, the failure is more likely that job's.
    has_failed = ends_a_process(event) or ("runs-the-program" in event.tags and not job.progress)
    return event.from_job and has_failed and "kill" not in event.tags and not event.source.shared


def _has_failed(job: Timeline, others: list[Event], closings: list[Event], last_step: Progress | None) -> bool:
    """Each worker and each node reports its own success, so no success makes up for a process that failed."""
    firm = [event for event in closings if job.weight(event) == "firm"]
    proofs: list[Event | Progress] = [*firm, *([last_step] if last_step else [])]
    done_at = {proof.source.log: position(proof) for proof in sorted(proofs, key=position)}

    def is_failure(event: Event) -> bool:
        if ends_a_process(event) or not {"stop", "interrupt"}.isdisjoint(event.tags):
            return True
        is_strong = job.weight(event) != "weak" or event.traceback is not None
        is_serious = "timeout" in event.tags or (event.cause is not None and is_strong)
        if not is_serious or not proofs:
            return is_serious
        if event.source.log in done_at:
            return position(event) > done_at[event.source.log]
        # An error in another log cannot be put in order. It stands if the job printed nothing much after it.
        is_last = event.source.lines_read - event.last.line <= MAX_CLOSING_LINES
        return event.from_job and is_last and not (firm and event.traceback)

    return any(map(is_failure, others))


def _final_closings(job: Timeline, closings: list[Event], work: Work) -> list[Event]:
    """The closing lines after which the job begins no work that it leaves unfinished."""
    return [each for each in closings if "whole-job" in each.tags or not _goes_on_after(job, each, work)]


def _goes_on_after(job: Timeline, closing: Event, work: Work) -> bool:
    log, line, routine = closing.source.log, closing.last.line, closing.source.last_routine_line
    steps = {mark.step for mark in work.steps.get(log, ()) if position(mark) > position(closing)}
    # A progress bar is drawn once more as it closes.
    allowed_steps = 0 if job.weight(closing) == "weak" else 1
    if starts_again(job, closing) or (len(steps) > allowed_steps and log not in work.complete):
        return True
    if job.weight(closing) != "weak" or "at-exit" in closing.tags:
        return False
    if "results" in closing.tags:
        # In a short log, no line has come often enough to count as routine.
        may_be_first_round = not (routine or work.steps) and line - closing.first.line > _MAX_LINES_AFTER_CLOSING
        is_a_step = any(position(mark) == position(closing) for mark in work.steps.get(log, ()))
        is_in_the_loop = is_a_step or line <= routine or may_be_first_round or bool(work.unfinished or work.epochs_left)
    else:
        is_in_the_loop = line + _MAX_LINES_AFTER_CLOSING < routine or bool(work.unfinished - {log})
    return is_in_the_loop or is_about_to_work(closing.source, line)
