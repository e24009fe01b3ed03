"""Did the job reach its last step? Progress lines count steps, epochs or both, and state the totals only sometimes."""

import re
from functools import cached_property

from gpu_attribution.engine import Progress, Timeline
from gpu_attribution.engine.model.events import Source, parse_step
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.rules.correlation.common import position
from gpu_attribution.rules.parsers.closing_lines import (
    Counter,
    announces_more_work,
    counters_in,
    epoch_in,
    is_bar,
    is_own_output,
)

# A bar that was full at once only prepared the work.
_INSTANT_BAR = re.compile(r"\[00:0[01]<")
# A bar is drawn only a few times a second, and one that erases itself is never drawn full.
_NEARLY_FULL = 0.95
# A log may not show whether it counts from zero. With this many epochs, few jobs stop exactly one short.
_MIN_EPOCHS_TO_ASSUME_ZERO = 20
# After each pass, a program may print this many lines about it.
_MAX_LINES_ABOUT_A_PASS = 2


class Work:
    """How far each log's progress lines got."""

    def __init__(self, job: Timeline) -> None:
        self._job = job
        self.steps = group_by(sorted(job.progress, key=position), lambda mark: mark.source.log)
        self._counted = {log: marks for log, marks in self.steps.items() if counters_in(marks[-1].at.text)}
        # The logs whose last counter has reached its total, and those in which it is well short of that.
        self.complete = {log for log, marks in self._counted.items() if _is_complete(marks)}
        self.unfinished = {
            log for log, marks in self._counted.items() if not _is_nearly_full(marks[-1])
        } - self.complete

    @cached_property
    def epochs_left(self) -> int | None:
        """None if no line gives the number of epochs, whether with an epoch or among the program's settings."""
        job, configured = self._job, self._configured("epochs")
        counters = {each.source: each for each in sorted(job.facts, key=position) if "epoch-counter" in each.tags}
        left = []
        for log, counter in counters.items():
            epoch = counter.number("epoch") or 0
            total = counter.number("epochs") or configured
            if total and epoch <= total:
                left.append(max(0, total - epoch - (total >= _MIN_EPOCHS_TO_ASSUME_ZERO or _first_number(log) == 0)))
        return max(left, default=None)

    @cached_property
    def last_step(self) -> Progress | None:
        """The progress line that shows all the work done, unless any log shows more to come."""
        if not self.steps or self.complete != self._counted.keys() or self.epochs_left:
            return None
        last = next(iter((self._counted or self.steps).values()))[-1]
        # The line of the settings may itself look like a step.
        has_advanced = len(self.steps[last.source.log]) > 2 and not is_bar(last.at.text)
        if has_advanced and parse_step(last.step)[-1:] == (self._configured("steps"),):
            return last
        if self.epochs_left == 0:
            begun = (each for each in self._job.facts if "epoch-counter" in each.tags and each.source is last.source)
            # An epoch's number may be printed as it begins.
            return last if max(map(position, begun), default=(0, 0)) <= position(last) or self._counted else None
        uncounted = (marks[-1] for log, marks in self.steps.items() if log not in self._counted)
        if not self._counted or _INSTANT_BAR.search(last.at.text) or any(map(_is_last_line, uncounted)):
            return None
        counter, epoch = counters_in(last.at.text)[-1], epoch_in(last.at.text)
        # The end of an epoch is not the end of the job, unless the counter is the epochs' own.
        if epoch is not None and not counter.is_epoch and abs(counter.done - epoch) > 1:
            return None
        is_only_pass = _is_only_pass(last.source, counter)
        if is_only_pass and not is_bar(last.at.text):
            return last
        logs, routine = self._job.job_logs, last.source.last_routine_line
        if any(is_about_to_work(log, last.at.line if log is last.source else 0) for log in logs):
            return None
        if is_only_pass:
            return last if routine <= last.at.line + _MAX_LINES_ABOUT_A_PASS else None
        # After one pass of many, only lines of a new kind show that no other was to follow.
        has_epochs = any(epoch_in(mark.at.text) is not None for marks in self.steps.values() for mark in marks)
        has_news = any(at.line > max(routine, last.at.line) and is_own_output(at.text) for at in last.source.last_lines)
        return last if has_news and routine <= last.at.line and not has_epochs else None

    def _configured(self, unit: str) -> int | None:
        """The number of epochs or steps in the program's settings, if they give just one."""
        notes = (note for log in self._job.job_logs for note in log.notes if note.name == f"{unit}-configured")
        totals = {int(note.fields[unit]) for note in notes}
        return totals.pop() if len(totals) == 1 else None


def is_about_to_work(log: Source, after_line: int) -> bool:
    """Whether the log's last line, if it is below the given one, announces more work."""
    last = log.last_lines[-1:]
    return any(at.line > after_line and announces_more_work(at.text) and not counters_in(at.text) for at in last)


def _is_complete(marks: list[Progress]) -> bool:
    """Whether each counter in the last line has reached its total, or will before another line is due."""
    last = marks[-1]
    *outer, inner = counters_in(last.at.text)
    from_zero = _first_number(last.source) == 0
    if is_bar(last.at.text):
        is_complete = inner.done == inner.total
    else:
        before = counters_in(marks[-2].at.text) if len(marks) > 1 else []
        stride = inner.done - before[-1].done if before and not inner.is_epoch else 1
        is_complete = inner.done + (stride if stride > 1 else 1 + from_zero) > inner.total > 1
    return is_complete and all(each.done + from_zero >= each.total for each in outer)


def _is_last_line(mark: Progress) -> bool:
    return all(at.line <= mark.at.line for at in mark.source.last_lines)


def _is_nearly_full(mark: Progress) -> bool:
    counter = counters_in(mark.at.text)[-1]
    has_lines_below = mark.source.lines_read - mark.at.line > _MAX_LINES_ABOUT_A_PASS
    return is_bar(mark.at.text) and has_lines_below and counter.done >= _NEARLY_FULL * counter.total


def _is_only_pass(log: Source, counter: Counter) -> bool:
    """Whether the log counts up to this total only once."""
    counters = (each[-1] for sample in log.samples if (each := counters_in(sample.at.text)))
    done = [each.done for each in counters if each.total == counter.total]
    return done == sorted(done) and (len(set(done)) > 1 or len(done) <= _MAX_LINES_ABOUT_A_PASS)


def _first_number(log: Source) -> float | None:
    """The number of the log's first step or epoch. A bar always starts at zero, and so says nothing."""
    first = next((each for each in log.samples if not is_bar(each.at.text)), None)
    return next(iter(parse_step(first.step)), None) if first else None
