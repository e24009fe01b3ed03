"""Which progress lines follow an error, and whether they show that the job survived it."""

from collections.abc import Iterable, Sequence
from math import inf

from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK, STEP_IN_FLIGHT, USUAL_SHUTDOWN
from gpu_attribution.engine.model.events import Event, Occurrence, Progress, Source
from gpu_attribution.engine.model.grouping import group_by

# Thousands of ranks may each log the same steps, so an event is compared with only the latest steps of other logs.
_MAX_STEPS_OF_OTHER_LOGS = 24
# The watchdogs of all ranks fire together, so a few of them show when.
_MAX_TIMEOUTS_TRIED = 8


class ProgressIndex:
    """Finds the progress lines that follow a given line, in its own log or in another."""

    def __init__(self, marks: Sequence[Progress], events: Iterable[Event]) -> None:
        errors: set[tuple[Source, float | None]] = set()
        if any(mark.at.time is None for mark in marks):
            errors = {(event.source, at.time) for event in events for at in (event.first, event.last)}
        self.marks = [_undated_if_flushed(mark, errors) for mark in marks]
        self._by_log = group_by(self.marks, lambda mark: mark.source.log)
        dated = sorted((mark for mark in self.marks if mark.at.earliest), key=lambda mark: -(mark.at.earliest or 0))
        by_step = group_by(dated, lambda mark: mark.step)
        self._latest = [of_step[0] for of_step in by_step.values()][:_MAX_STEPS_OF_OTHER_LOGS]
        self._last_line = {mark.source: mark.at.line for mark in sorted(self.marks, key=lambda mark: mark.at.line)}

    def since(self, source: Source, at: Occurrence, until: Event | None = None) -> list[Progress]:
        """The progress that was logged after a line of `source`, and not after `until`."""
        if len(self._last_line) == 1 and at.line > self._last_line.get(source, at.line):
            return []
        elsewhere = (mark for mark in self._latest if mark.source.log != source.log)
        marks = [mark for mark in (*self._by_log.get(source.log, ()), *elsewhere) if _follows(mark, source, at)]
        return [mark for mark in marks if until is None or not _follows(mark, until.source, until.first)]


def find_aborted_steps(marks: list[Progress], timeouts: list[Event], restarts: list[Event]) -> set[Progress]:
    """When a watchdog aborts a stuck collective, the call returns, and the program may log that step as it dies."""
    for timeout in timeouts[:_MAX_TIMEOUTS_TRIED] if marks else ():
        for at in timeout.occurrences:
            if any(each.source is timeout.source and each.last.line > at.line for each in restarts):
                continue
            later = [mark for mark in marks if _follows(mark, timeout.source, at)]
            in_time = all((mark.at.time or 0) - (at.time or inf) <= USUAL_SHUTDOWN for mark in later)
            if len({mark.step for mark in later}) == 1 and in_time:
                return set(later)
    return set()


def shows_survival(marks: Sequence[Progress], at: Occurrence) -> bool:
    """Whether the progress after a line shows that the job survived it.

    One more step in the same log is not enough, nor are undated steps that all appear within moments of the line.
    """
    if at.latest is not None and any(_is_after(mark, at.latest) for mark in marks):
        return True
    flushed = at.time is not None and all(
        mark.at.time is None and (mark.at.latest or inf) - at.time < REPORTING_SLACK for mark in marks
    )
    return len({mark.step for mark in marks}) > 1 and not flushed


def _undated_if_flushed(mark: Progress, errors: set[tuple[Source, float | None]]) -> Progress:
    """A dying process flushes steps that it took long before, so an error line above a step does not date it."""
    if mark.at.time is None and (mark.source, mark.at.earliest) in errors:
        return mark._replace(at=mark.at._replace(earliest=None))
    return mark


def _is_after(mark: Progress, time: float) -> bool:
    return mark.at.earliest is not None and mark.at.earliest > time + STEP_IN_FLIGHT


def _follows(mark: Progress, source: Source, at: Occurrence) -> bool:
    if mark.source.log != source.log:
        return at.latest is not None and _is_after(mark, at.latest)
    flushed_late = mark.at.time is not None and at.earliest is not None and mark.at.time < at.earliest
    return (mark.source.part, mark.at.line) > (source.part, at.line) and not flushed_late
