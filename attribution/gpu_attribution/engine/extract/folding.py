"""Folds repeats of a line into one event, so that memory follows ranks and not bytes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from gpu_attribution.engine.extract.lines import Found
from gpu_attribution.engine.model.events import Event, Occurrence
from gpu_attribution.engine.model.inputs import Scope

# A repeat after this much silence may be a new incident, so its time is kept.
PAUSE_SECONDS = 30
MAX_RESUMPTIONS = 16
# Beyond this many different keys of one signature in one log, further ones share an event, the job's own excepted.
MOST_VARIANTS = 2000
# The sides of the job's window.
BEFORE, INSIDE, AFTER = -1, 0, 1


@dataclass(slots=True)
class Fold:
    event: Event
    # The line of the latest progress that came before the latest occurrence.
    progress_line: int

    def add(self, occurrence: Occurrence, progress_line: int) -> None:
        event = self.event
        last = event.last
        if (
            progress_line != self.progress_line
            or (occurrence.time and last.time and occurrence.time - last.time > PAUSE_SECONDS)
            or (occurrence.uptime and last.uptime and occurrence.uptime - last.uptime > PAUSE_SECONDS)
        ):
            event.resumed = (*event.resumed[1 - MAX_RESUMPTIONS :], occurrence)
            self.progress_line = progress_line
        event.last = occurrence
        event.count += 1


class Folds:
    def __init__(self, scope: Scope) -> None:
        self._job_ids = scope.job_ids
        self._opens, self._closes = scope.window
        # The line of the latest progress.
        self.progress_line = 0
        self._open: dict[Hashable, Fold] = {}
        self._variants: defaultdict[str, set[Hashable]] = defaultdict(set)
        self.events: list[Event] = []
        self._speakers: set[Hashable] = set()
        self._counted = 0

    def add(self, found: Found) -> list[Fold]:
        """Returns the folds that a line's events went into."""
        folds = []
        for event, variant in found:
            if variant and variant not in (known := self._variants[event.name]):
                if len(known) < MOST_VARIANTS or event.fields.get("job") in self._job_ids:
                    known.add(variant)
                else:
                    variant = None
            key = (event.name, event.node, event.rank, event.task, event.device, variant, self.side(event.first))
            fold = self._open.setdefault(key, Fold(event, self.progress_line))
            if fold.event is event:
                self.events.append(event)
            else:
                fold.add(event.first, self.progress_line)
            folds.append(fold)
        return folds

    def side(self, at: Occurrence) -> int:
        if (time := at.earliest) is not None:
            return BEFORE if time < self._opens else AFTER if time > self._closes else INSIDE
        return BEFORE if at.latest is not None and at.latest < self._opens else INSIDE

    def side_of_all(self, times: Iterable[float]) -> int | None:
        """The side that all these times are on, if they are on one."""
        sides = {self.side(Occurrence(0, b"", time, time, time)) for time in times} or {INSIDE}
        return sides.pop() if len(sides) == 1 else None

    def count_speakers(self) -> int:
        """A rank is one, however its lines are labelled."""
        for event in self.events[self._counted :]:
            number = event.task if event.rank is None else event.rank
            self._speakers.add((event.node, event.device) if number is None else number)
        self._counted = len(self.events)
        return len(self._speakers)

    def close(self) -> None:
        """What comes next folds apart from all that came before."""
        self._open.clear()
