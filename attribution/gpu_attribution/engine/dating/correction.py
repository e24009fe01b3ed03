"""Corrects the times of what was extracted, to one reading of them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from itertools import groupby

from gpu_attribution.engine.dating.readings import SourceClock, TimeReading
from gpu_attribution.engine.dating.repeated_hour import ALL_FIRST
from gpu_attribution.engine.dating.years import YEAR
from gpu_attribution.engine.extract.folding import Folds
from gpu_attribution.engine.extract.logs import Extraction
from gpu_attribution.engine.extract.stamps import stamp_of
from gpu_attribution.engine.model.artifacts import Artifact, Printout
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import in_nearest_year, is_yearless
from gpu_attribution.engine.text.prefix import Prefixes

Move = Callable[[Occurrence], Occurrence]


def apply_reading(
    found: Extraction, scanned: Scope, reading: TimeReading, prefixes: Prefixes, *, copy: bool
) -> Extraction:
    """`found` is left as it is. Without `copy`, the result shares with it whatever needs no correction."""
    moves: dict[Source, Move] = {
        source: _Correction(source, clock, reading.near, prefixes).move
        for source, clock in reading.clocks.items()
        if _differs(source, clock, reading.near)
    }
    window_moved = reading.scope.window != scanned.window
    if not (moves or window_moved or copy):
        return found
    if copy:
        moves = dict.fromkeys(found.sources, _unmoved) | moves
    sources = {source: _moved_source(source, move, reading.clocks[source]) for source, move in moves.items()}
    events: list[Event] = []
    for event in found.events:
        if move := moves.get(event.source):
            events += split_at_the_window(moved_event(event, move, sources[event.source]), reading.scope)
        else:
            events += split_at_the_window(event, reading.scope) if window_moved else [event]

    def artifact(each: Artifact[object]) -> Artifact[object]:
        if isinstance(printout := each.content, Printout) and printout.log in moves:
            return Artifact(
                each.source, replace(printout, log=sources[printout.log], at=moves[printout.log](printout.at))
            )
        return each

    return Extraction(
        [sources.get(source, source) for source in found.sources],
        events,
        [
            mark._replace(source=sources[mark.source], at=moves[mark.source](mark.at)) if mark.source in moves else mark
            for mark in found.progress
        ],
        [
            (sources[source], moves[source](at)) if source in moves else (source, at)
            for source, at in found.unknown_lines
        ],
        list(map(artifact, found.artifacts)),
    )


def moved_event(event: Event, move: Move, source: Source) -> Event:
    first = move(event.first)
    last = first if event.last is event.first else move(event.last)
    return replace(event, source=source, first=first, last=last, resumed=tuple(map(move, event.resumed)))


def split_at_the_window(event: Event, scope: Scope) -> Iterator[Event]:
    """Repeats were folded by the window as first read. Those that now lie on different sides of it are parted."""
    if event.first is event.last or event.from_metrics:
        yield event
        return
    lines = sorted({at.line: at for at in event.occurrences}.values(), key=lambda at: at.line)
    groups = [list(group) for _, group in groupby(lines, Folds(scope).side)]
    if len(groups) == 1:
        yield event
        return
    for group in groups:
        # Only some repeats are kept, so the others are counted with the last.
        count = len(group) + (event.count - len(lines) if group is groups[-1] else 0)
        resumed = tuple(at for at in group[1:] if at in event.resumed)
        yield replace(event, first=group[0], last=group[-1], resumed=resumed, count=count)


def _unmoved(at: Occurrence) -> Occurrence:
    return at


def _differs(source: Source, clock: SourceClock, near: float) -> bool:
    stamps = source.stamps
    if clock.second_pass_from != ALL_FIRST or any(years for _, years in clock.years):
        return True
    if clock.zone != source.zone and not all(stamp.has_zone for stamp in stamps):
        return True
    times = (source.first_time, source.last_time, *(stamp.time for stamp in stamps))
    return not clock.years and any(time and is_yearless(time) and abs(time - near) > YEAR / 2 for time in times)


def _moved_source(source: Source, move: Move, clock: SourceClock) -> Source:
    def edge(time: float | None, line: int) -> float | None:
        return move(Occurrence(line, b"", time, time, time)).time

    return replace(
        source,
        zone=clock.zone,
        first_time=edge(source.first_time, 1),
        last_time=edge(source.last_time, source.lines_read),
        last_uptimes={host: move(at) for host, at in source.last_uptimes.items()},
        samples=[each._replace(at=move(each.at)) for each in source.samples],
        rank_samples=[each._replace(at=move(each.at)) for each in source.rank_samples],
        notes=[each._replace(at=move(each.at)) for each in source.notes],
    )


class _Correction:
    """Of one source."""

    def __init__(self, source: Source, clock: SourceClock, near: float, prefixes: Prefixes) -> None:
        self._read_in, self._clock, self._near, self._prefixes = source.zone, clock, near, prefixes
        self._year_starts = [line for line, _ in clock.years]
        # A log may mix stamps of several forms. A time that is taken from another line is treated as most of them are.
        stamps = source.stamps
        self._forms = {stamp.time: (stamp.has_zone, stamp.has_year) for stamp in stamps}
        forms = sorted(self._forms.values())
        self._usual_form = max(dict.fromkeys(forms), key=forms.count, default=(False, False))
        self._is_mixed = len(set(forms)) > 1
        self._shifts: dict[tuple[float, bool, int, bool], float] = {}

    def move(self, at: Occurrence) -> Occurrence:
        if at.time is None:
            return at._replace(earliest=self._time(at.earliest, at.line), latest=self._time(at.latest, at.line))
        if self._is_mixed and (stamp := stamp_of(at.raw, self._prefixes)):
            self._forms[at.time] = stamp.has_zone, stamp.has_year
        time = self._time(at.time, at.line)
        return at._replace(time=time, earliest=time, latest=time)

    def _time(self, time: float | None, line: int) -> float | None:
        if time is None:
            return None
        has_zone, has_year = self._forms.get(time, self._usual_form)
        turns = self._clock.years[max(0, bisect_right(self._year_starts, line) - 1)][1] if self._clock.years else 0
        key = time // 60 * 60, has_zone, 0 if has_year else turns, line >= self._clock.second_pass_from
        if key not in self._shifts:
            self._shifts[key] = self._minute(*key) - key[0]
        return time + self._shifts[key]

    def _minute(self, time: float, has_zone: bool, years: int, second_pass: bool) -> float:
        wall = datetime.fromtimestamp(time, self._read_in)
        if not has_zone:
            wall = wall.replace(tzinfo=self._clock.zone)
        if is_yearless(time) and not self._clock.years:
            wall = in_nearest_year(wall, self._near)
        elif years:
            try:
                wall = wall.replace(year=wall.year + years)
            except ValueError:  # 29 February
                return wall.timestamp() + years * YEAR
        # The second reading of a time that summer time skipped would be an hour early.
        return wall.timestamp() if has_zone else max(wall.replace(fold=fold).timestamp() for fold in {0, second_pass})
