"""Decides whether the job succeeded: it reached its last step or a closing line, and no rank failed.

The weight of a success's signature says who speaks. firm: a framework or a launcher, which prints it only after the
work. vague: the program, in its own words. weak: the batch script or the scheduler, which say so whatever happened.
"""

import re
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Progress, Ruling, Timeline, derived, doubtful, rule, unrelated, upheld
from gpu_attribution.engine.extract.lines import STARTS_LAUNCH
from gpu_attribution.engine.model.events import Source, parse_step
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.rules.correlation.common import SURVIVED, dismiss, ends_a_process, event_at, position
from gpu_attribution.rules.parsers.closing_lines import announces_more_work, counters_in

# A script that runs a program several times repeats the program's closing line, and a few lines below it.
_MAX_LINES_AFTER_CLOSING = 2
_EPOCH = re.compile(r"(?i)epoch")
_INSTANT_BAR = re.compile(r"\[00:0[01]<")
_NUMBERED_EPOCH = re.compile(r"(?i)epoch[ :=\[]{0,8}\d{1,9}(?![\d.])")


@rule(Phase.RECOVERY)
def job_succeeded(job: Timeline) -> Iterator[Ruling]:
    """A job that reached its last step or a closing line, with no rank failing, has no cause. Neither a script's last
    words nor exit code 0 undo an uncaught exception."""
    state = job.scope.terminal_state
    closings = [event for event in job.candidates if event.cause == "none"]
    others = [event for event in job.related if event.cause != "none"]
    final = _final_closings(job, closings) if state in ("pass", "unknown") else []
    last_step = _last_step(job) if state in ("pass", "unknown") else None
    if state == "pass":
        succeeded = not any(map(_is_failure_despite_exit_code, others))
    else:
        succeeded = bool(final or last_step) and not _has_failed(job, others, final, last_step)
    if not succeeded:
        yield from (unrelated(event, "one part of the job finished, but not all of it") for event in closings)
        return
    yield from (upheld(event, "nothing failed after it") for event in final)
    yield from (unrelated(event, "the job went on after it") for event in set(closings).difference(final))
    yield from (dismiss(job, event, "the job succeeded", SURVIVED) for event in others)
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
    if not closings:
        return "the log shows the last step, but no closing line"
    if not last_step and all(job.weight(event) != "firm" for event in closings):
        return "only the program's or its script's own words say so"
    return None


def _is_failure_despite_exit_code(event: Event) -> bool:
    return event.from_job and ends_a_process(event) and "kill" not in event.tags


def _has_failed(job: Timeline, others: list[Event], closings: list[Event], last_step: Progress | None) -> bool:
    """Each worker and each node reports its own success, so no success makes up for a process that failed."""
    proofs = [event for event in closings if job.weight(event) == "firm"] + ([last_step] if last_step else [])
    done_at = {proof.source.log: position(proof) for proof in sorted(proofs, key=position)}
    for event in others:
        is_before_the_end = position(event) < done_at.get(event.source.log, (-1, 0))
        if ends_a_process(event) or "stop" in event.tags or ("timeout" in event.tags and not is_before_the_end):
            return True
        if event.cause and job.weight(event) != "weak" and not is_before_the_end:
            # An error in another log cannot be put in order, and the finished work shows that it was survived.
            is_survived = proofs and event.source.log not in done_at and job.weight(event) != "firm"
            if not (is_survived or (proofs and (not event.from_job or event.traceback))):
                return True
    return False


def _final_closings(job: Timeline, closings: list[Event]) -> list[Event]:
    """The closing lines after which the job begins no work that it leaves unfinished."""
    if not closings:
        return []
    steps = _steps_by_log(job)
    starts = {start.source.log: position(start) for start in _starts(job)}
    unfinished = {log for log, marks in steps.items() if counters_in(marks[-1].at.text) and not _is_final(marks)}

    def is_final(closing: Event) -> bool:
        log, at = closing.source.log, position(closing)
        if "whole-job" in closing.tags:
            return True
        later = {mark.step for mark in steps.get(log, ()) if position(mark) > at}
        if at < starts.get(log, at):
            return False
        if job.weight(closing) != "weak":
            # A progress bar is drawn once more as it closes.
            return len(later) < 2 or _is_final(steps[log])
        routine = closing.source.last_routine_line
        if "results" in closing.tags:
            is_in_the_loop = closing.last.line <= routine or bool(unfinished or _epochs_left(job))
        else:
            is_in_the_loop = closing.last.line + _MAX_LINES_AFTER_CLOSING < routine or bool(unfinished - {log})
        goes_on = (later and not _is_final(steps[log])) or _is_about_to_work(closing.source, closing.last.line)
        return not (is_in_the_loop or goes_on)

    return list(filter(is_final, closings))


def _last_step(job: Timeline) -> Progress | None:
    """The progress line that shows all the work done, unless any log shows more to come."""
    logs = list(_steps_by_log(job).values())
    # A line may count only epochs, while another log's bar counts the steps of each.
    counted = [marks for marks in logs if counters_in(marks[-1].at.text)]
    if not counted or not all(map(_is_final, counted)):
        return None
    last = counted[0][-1]
    if any(start.source is last.source and position(start) > position(last) for start in _starts(job)):
        return None
    if (left := _epochs_left(job)) is not None:
        return None if left else last
    # The end of an epoch, or of one pass of many, is not known to be the end of the job.
    if any(_EPOCH.search(mark.at.text) for marks in logs for mark in marks[-2:]) and not _is_one_pass(last.source):
        return None
    # A bar that was full at once only prepared the work.
    if last.source.last_routine_line > last.at.line or _INSTANT_BAR.search(last.at.text):
        return None
    return (
        None if any(_is_about_to_work(log, last.at.line if log is last.source else 0) for log in job.job_logs) else last
    )


def _epochs_left(job: Timeline) -> int | None:
    """By the last line of each log that gives the number of epochs; None if none does."""
    counters = sorted((fact for fact in job.facts if "epoch-counter" in fact.tags), key=position)
    left = {each.source: (each.number("epochs") or 0) - (each.number("epoch") or 0) for each in counters}
    return max((max(0, count - _offset(log)) for log, count in left.items()), default=None)


def _is_one_pass(log: Source) -> bool:
    """Whether one counter runs through the whole log, and its lines do not name an epoch of which it is a part."""
    positions = [parse_step(each.step) for each in log.samples if each.kind == log.samples[-1].kind]
    return positions == sorted(positions) and not _NUMBERED_EPOCH.search(log.samples[-1].at.text if positions else "")


def _is_about_to_work(log: Source, after_line: int) -> bool:
    last = log.last_lines[-1:]
    return any(at.line > after_line and announces_more_work(at.text) and not counters_in(at.text) for at in last)


def _is_final(marks: list[Progress]) -> bool:
    """Whether each counter in the last of a log's progress lines has reached its total, or will before another line."""
    counters, before = counters_in(marks[-1].at.text), counters_in(marks[-2].at.text) if len(marks) > 1 else []
    if not counters:
        return False
    *outer, inner = counters
    offset = _offset(marks[-1].source)
    if marks[-1].at.text.count("|") > 1 and "%|" in marks[-1].at.text:
        is_complete = inner.done == inner.total
    else:
        stride = inner.done - before[-1].done if before and not inner.is_epoch else 1
        is_complete = inner.done + offset + max(1, stride) > inner.total
    return is_complete and inner.total > 1 and all(each.done + offset >= each.total for each in outer)


def _offset(log: Source) -> int:
    """1 if the log counts from zero, which is then to be added to its counters."""
    first = next((each for each in log.samples if each.kind != "progress-bar"), None)
    return int(first is not None and parse_step(first.step)[:1] == (0,))


def _steps_by_log(job: Timeline) -> dict[str, list[Progress]]:
    return group_by(sorted(job.progress, key=position), lambda mark: mark.source.log)


def _starts(job: Timeline) -> list[Event]:
    return sorted((fact for fact in job.facts if STARTS_LAUNCH in fact.tags), key=position)
