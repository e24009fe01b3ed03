"""Applies one reading of the times to what was extracted.

Logs are scanned once, with a provisional zone and year. Afterwards only the few times that were kept are corrected.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from itertools import groupby

from gpu_attribution.engine.dating.readings import SourceClock, TimeReading
from gpu_attribution.engine.dating.years import YEAR
from gpu_attribution.engine.dating.zones import ALL_FIRST
from gpu_attribution.engine.extract.folding import Folds
from gpu_attribution.engine.extract.logs import Extraction
from gpu_attribution.engine.extract.stamps import stamp_of
from gpu_attribution.engine.model.artifacts import Artifact, Printout
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import in_nearest_year, is_yearless
from gpu_attribution.engine.text.prefix import Prefixes

# Returns a line with corrected times.
Move = Callable[[Occurrence], Occurrence]


def apply_reading(found: Extraction, scanned: Scope, reading: TimeReading, prefixes: Prefixes) -> None:
    """Corrects `found` in place. It was scanned with the scope `scanned`."""
    moves: dict[Source, Move] = {}
    for source, clock in zip(found.sources, reading.clocks.values(), strict=True):
        if _needs_correction(source, clock, reading.near):
            moves[source] = _Corrector(source, clock, reading.near, prefixes).move
            _move_source(source, moves[source])
            source.zone = clock.zone
    window_moved = reading.scope.window != scanned.window
    if not (moves or window_moved):
        return

    def move(source: Source, at: Occurrence) -> Occurrence:
        return moves[source](at) if source in moves else at

    events: list[Event] = []
    for event in found.events:
        if event.source in moves:
            events += split_at_window(move_event(event, moves[event.source]), reading.scope)
        else:
            events += split_at_window(event, reading.scope) if window_moved else [event]
    found.events = events
    found.progress = [each._replace(at=move(each.source, each.at)) for each in found.progress]
    found.unknown_lines = [
        log._replace(lines=[line._replace(at=move(log.source, line.at)) for line in log.lines])
        for log in found.unknown_lines
    ]
    for index, artifact in enumerate(found.artifacts):
        if isinstance(printout := artifact.content, Printout):
            found.artifacts[index] = Artifact(artifact.source, replace(printout, at=move(printout.log, printout.at)))


def move_event(event: Event, move: Move) -> Event:
    """A copy of the event with corrected times."""
    first = move(event.first)
    last = first if event.last is event.first else move(event.last)
    return replace(event, first=first, last=last, resumed=tuple(map(move, event.resumed)))


def split_at_window(event: Event, scope: Scope) -> list[Event]:
    """Splits an event whose repeats, folded by their times as first read, now lie on different sides of the window."""
    if event.first is event.last or event.from_metrics:
        return [event]
    lines = sorted({at.line: at for at in event.occurrences}.values(), key=lambda at: at.line)
    groups = [list(group) for _, group in groupby(lines, Folds(scope).side)]
    if len(groups) == 1:
        return [event]
    parts = []
    for group in groups:
        # The times of most repeats were not kept, so those are counted with the last group.
        count = len(group) + (event.count - len(lines) if group is groups[-1] else 0)
        resumed = tuple(at for at in group[1:] if at in event.resumed)
        parts.append(replace(event, first=group[0], last=group[-1], resumed=resumed, count=count))
    return parts


def _needs_correction(source: Source, clock: SourceClock, near: float) -> bool:
    stamps = source.stamps
    zone_changed = clock.zone != source.zone and not all(stamp.has_zone for stamp in stamps)
    if zone_changed or clock.second_pass_from != ALL_FIRST or any(years for _, years in clock.years):
        return True
    times = (source.first_time, source.last_time, *(stamp.time for stamp in stamps))
    return not clock.years and any(time and is_yearless(time) and abs(time - near) > YEAR / 2 for time in times)


def _move_source(source: Source, move: Move) -> None:
    first, last = source.first_time, source.last_time
    source.first_time = move(Occurrence(1, b"", first, first, first)).time
    source.last_time = move(Occurrence(source.lines_read, b"", last, last, last)).time
    source.last_uptimes = {host: move(at) for host, at in source.last_uptimes.items()}
    source.samples = [each._replace(at=move(each.at)) for each in source.samples]
    source.rank_samples = [each._replace(at=move(each.at)) for each in source.rank_samples]
    source.notes = [each._replace(at=move(each.at)) for each in source.notes]


class _Corrector:
    """Corrects the times of one source. A zone or a year that a line states itself is kept."""

    def __init__(self, source: Source, clock: SourceClock, near: float, prefixes: Prefixes) -> None:
        self._scanned_zone, self._clock, self._near, self._prefixes = source.zone, clock, near, prefixes
        self._year_starts = [line for line, _ in clock.years]
        # A timestamp's form is whether it has a zone and a year. A log may mix forms, and a time that was taken from
        # another line is assumed to have the commonest.
        self._forms = {stamp.time: (stamp.has_zone, stamp.has_year) for stamp in source.stamps}
        forms = sorted(self._forms.values())
        self._usual_form = max(dict.fromkeys(forms), key=forms.count, default=(False, False))
        self._is_mixed = len(set(forms)) > 1
        self._shifts: dict[tuple[float, bool, int, bool], float] = {}

    def move(self, at: Occurrence) -> Occurrence:
        if at.time is None:
            return at._replace(earliest=self._correct(at.earliest, at.line), latest=self._correct(at.latest, at.line))
        if self._is_mixed and (stamp := stamp_of(at.raw, self._prefixes)):
            self._forms[at.time] = stamp.has_zone, stamp.has_year
        time = self._correct(at.time, at.line)
        return at._replace(time=time, earliest=time, latest=time)

    def _correct(self, time: float | None, line: int) -> float | None:
        if time is None:
            return None
        has_zone, has_year = self._forms.get(time, self._usual_form)
        years = 0
        if self._clock.years and not has_year:
            _, years = self._clock.years[max(0, bisect_right(self._year_starts, line) - 1)]
        minute = time // 60 * 60
        key = minute, has_zone, years, line >= self._clock.second_pass_from
        if key not in self._shifts:
            self._shifts[key] = self._correct_minute(*key) - minute
        return time + self._shifts[key]

    def _correct_minute(self, time: float, has_zone: bool, years: int, second_pass: bool) -> float:
        wall = datetime.fromtimestamp(time, self._scanned_zone)
        if not has_zone:
            wall = wall.replace(tzinfo=self._clock.zone)
        if is_yearless(time) and not self._clock.years:
            wall = in_nearest_year(wall, self._near)
        elif years:
            try:
                wall = wall.replace(year=wall.year + years)
            except ValueError:  # 29 February
                return wall.timestamp() + years * YEAR
        # The later value is taken, because `fold=1` would put a time that summer time skipped an hour early.
        return wall.timestamp() if has_zone else max(wall.replace(fold=fold).timestamp() for fold in {0, second_pass})
