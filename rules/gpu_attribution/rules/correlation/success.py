"""Decides whether the job succeeded: it reached its last step or a closing line, and no rank failed.

The weight of a success's signature says who speaks. firm: a framework or a launcher, which prints it only after the
work. vague: the program, in its own words. weak: the batch script or the scheduler, which say so whatever happened.
"""

import re
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Progress, Ruling, Timeline, derived, doubtful, rule, unrelated, upheld
from gpu_attribution.engine.extract.lines import STARTS_LAUNCH
from gpu_attribution.engine.model.events import parse_step
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.rules.correlation.common import SURVIVED, dismiss, ends_a_process, event_at, position
from gpu_attribution.rules.parsers.closing_lines import announces_more_work, counters_in

_EPOCH = re.compile(r"(?i)epoch")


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
    if last_step and all(job.weight(event) == "weak" for event in final):
        basis = event_at(last_step.source, last_step.at)
        ruling = derived(basis, "nothing failed after it", name="last-step", cause="none", summary="the last step")
        yield ruling
        if not final:
            yield doubtful(ruling.event, "the log shows the last step, but no closing line")
    elif not last_step and all(job.weight(event) != "firm" for event in final):
        yield from (doubtful(event, "only the program's or its script's own words say so") for event in final)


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
    """The closing lines after which their log begins no work that it leaves unfinished."""
    if not closings:
        return []
    unfinished = [marks[-1] for marks in _steps_by_log(job) if not _is_final(marks)]
    begun = {each.source.log: position(each) for each in sorted([*unfinished, *_starts(job)], key=position)}
    steps = group_by(job.progress, lambda mark: mark.source.log)

    def is_final(closing: Event) -> bool:
        log, at = closing.source.log, position(closing)
        if "whole-job" in closing.tags or at >= begun.get(log, at):
            return True
        # A progress bar is drawn once more as it closes.
        later = {mark.step for mark in steps.get(log, ()) if position(mark) > at}
        return len(later) == 1 and not any(start.source.log == log and position(start) > at for start in _starts(job))

    return list(filter(is_final, closings))


def _last_step(job: Timeline) -> Progress | None:
    """The progress line that shows all the work done, unless any log shows more to come."""
    logs = _steps_by_log(job)
    if not logs or not any(map(_is_final, logs)):
        return None
    if any(not _is_final(marks) and counters_in(marks[-1].at.text) for marks in logs):
        return None
    last = next(marks[-1] for marks in logs if _is_final(marks))
    epochs = {fact.source: fact for fact in sorted(job.facts, key=position) if "epoch-counter" in fact.tags}
    if any(
        (fact.number("epoch") or 0) + _first_number(last) < (fact.number("epochs") or 0) for fact in epochs.values()
    ):
        return None
    # Without the number of epochs, the end of one of them is not known to be the end of training.
    if not epochs and _EPOCH.search(last.at.text) and not any(each.is_epoch for each in counters_in(last.at.text)):
        return None
    if any(start.source is last.source and position(start) > position(last) for start in _starts(job)):
        return None
    return (
        None if any(log.last_lines and announces_more_work(log.last_lines[-1].text) for log in job.job_logs) else last
    )


def _is_final(marks: list[Progress]) -> bool:
    """Whether each counter in the last of a log's progress lines has reached its total, or will before another line."""
    counters, before = counters_in(marks[-1].at.text), counters_in(marks[-2].at.text) if len(marks) > 1 else []
    if not counters:
        return False
    *outer, inner = counters
    is_bar = "|" in marks[-1].at.text and "it" in marks[-1].at.text and "%" in marks[-1].at.text
    stride = inner.done - before[-1].done if before and not is_bar and not inner.is_epoch else 1
    offset = _first_number(marks[-1])
    return inner.done + max(1, stride) + (offset and not is_bar) > inner.total and all(
        each.done + offset >= each.total for each in outer
    )


def _first_number(mark: Progress) -> int:
    """1 if the log counts from zero, which is then to be added to its counters."""
    samples = mark.source.samples
    return int(bool(samples) and samples[0].kind != "progress-bar" and parse_step(samples[0].step)[:1] == (0,))


def _steps_by_log(job: Timeline) -> list[list[Progress]]:
    return list(group_by(sorted(job.progress, key=position), lambda mark: mark.source.log).values())


def _starts(job: Timeline) -> list[Event]:
    return [fact for fact in job.facts if STARTS_LAUNCH in fact.tags]
