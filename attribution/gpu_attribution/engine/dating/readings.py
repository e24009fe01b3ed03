"""Lists the plausible readings of the evidence's times.

`Nov  2 01:30:00` leaves three questions open: its zone, its year, and (on the night when summer time ends) which pass
of the repeated hour is meant. A *reading* answers all three for every source and for the scheduler's window. The
evidence nearly always allows just one. If it allows several, the rules run once for each, and a node is blamed only if
all of them blame it (see `verdicts`).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timezone, tzinfo
from itertools import islice, product
from typing import Literal, NamedTuple

from gpu_attribution.engine.dating.years import BOOT, Years, plausible_years, reference_time
from gpu_attribution.engine.dating.zones import ALL_FIRST, ALL_SECOND, Zones, plausible_zones, second_pass_from
from gpu_attribution.engine.extract.logs import Extraction
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import DAY, offset_at

Question = Literal["zone", "year", "hour"]

_MAX_READINGS = 12


class SourceClock(NamedTuple):
    """How to read the times of one source that state no zone or no year."""

    zone: tzinfo
    # Pairs of a line and the years to add from that line on. If empty, a time without a year takes the nearest.
    years: Sequence[tuple[int, int]]
    # The line from which a time in the repeated hour is in its second pass.
    second_pass_from: float


@dataclass(frozen=True)
class TimeReading:
    scope: Scope
    # In the order of the extraction's sources, so that it also fits a copy of the extraction.
    clocks: Mapping[Source, SourceClock]
    # Roughly when the job ran.
    near: float
    # For each question, the index of this reading's answer among the plausible ones.
    answers: Mapping[Question, object]


def plausible_readings(scope: Scope, found: Extraction) -> list[TimeReading]:
    """The likeliest reading is first."""
    return list(islice(_all_readings(scope, found), _MAX_READINGS))


def _all_readings(scope: Scope, found: Extraction) -> Iterator[TimeReading]:
    near = reference_time(scope, found)
    opens = scope.workload.start.timestamp() if scope.workload.start else near
    year_choices = _year_choices(found, opens, near)
    zone_choices = plausible_zones(scope, found.sources, found.events, near)
    for (zone_index, zones), (year_index, years) in product(enumerate(zone_choices), enumerate(year_choices)):
        for window_index, moved in enumerate(_window_choices(scope, zones.scheduler)):
            for pass_index, passes in enumerate(_pass_choices(found, zones, moved, near)):
                clocks = {
                    source: SourceClock(zones.of(source), years.get(source, ()), passes.get(source, ALL_FIRST))
                    for source in found.sources
                }
                hour = window_index, pass_index
                yield TimeReading(moved, clocks, near, {"zone": zone_index, "year": year_index, "hour": hour})


def _year_choices(found: Extraction, opens: float, closes: float) -> list[Years]:
    """The first choice has every system log's likeliest years, the second their next likeliest, and so on."""
    logs = group_by((source for source in found.sources if source.log_class != "job"), lambda source: source.log)
    boots = [(event.source, at.time) for event in found.events if BOOT in event.tags for at in event.occurrences]
    by_log = list(filter(None, (plausible_years(parts, opens, closes, boots) for parts in logs.values())))
    return [
        {source: years for choices in by_log for source, years in choices[min(index, len(choices) - 1)].items()}
        for index in range(max(map(len, by_log), default=1))
    ]


def _window_choices(scope: Scope, zone: tzinfo) -> Iterator[Scope]:
    """The scope with the scheduler's zoneless times read in `zone`, once for each possible pass of a repeated hour."""
    workload = scope.workload
    if not scope.window_is_zoneless:
        yield scope
        return

    def move(time: datetime | None, fold: int) -> datetime | None:
        return time and time.astimezone(scope.timezone).replace(tzinfo=zone, fold=fold).astimezone(UTC)

    def move_seconds(time: float | None, fold: int) -> float | None:
        moved = move(datetime.fromtimestamp(time, UTC), fold) if time else None
        return moved.timestamp() if moved else None

    # `fold` is 1 in the second pass. Outside a repeated hour, all three pairs give the same window.
    folds = (1, 1), (0, 1), (0, 0)
    windows = {(move(workload.start, first), move(workload.end, last)): last for first, last in folds}
    valid = [(start, end) for start, end in reversed(windows) if not (start and end and end < start)]
    for start, end in valid or list(windows)[:1]:
        fold = windows[start, end]
        records = [
            replace(each, evidence=replace(each.evidence, time=move(each.evidence.time, fold)))
            for each in scope.records
        ]
        yield replace(
            scope,
            workload=replace(workload, start=start, end=end),
            records=tuple(records),
            next_attempt_start=move_seconds(scope.next_attempt_start, fold),
            as_of=move_seconds(scope.as_of, fold),
        )


def _pass_choices(found: Extraction, zones: Zones, scope: Scope, near: float) -> list[dict[Source, float]]:
    """Each log's `second_pass_from`. The job logs that do not show it share one guess, and the system logs another."""
    named = {zone for zone in map(zones.of, found.sources) if not isinstance(zone, timezone)}
    going_back = {zone for zone in named if offset_at(zone, near - 2 * DAY) > offset_at(zone, near + 2 * DAY)}
    if not going_back:
        return [{}]
    lines = [(event.source, at) for event in found.events for at in event.occurrences]
    lines += [(step.source, step.at) for step in found.progress]
    minutes: defaultdict[Source, set[float]] = defaultdict(set)
    for source, at in lines:
        if zones.of(source) in going_back and not all(stamp.has_zone for stamp in source.stamps):
            minutes[source].update(time // 60 * 60 for time in (at.earliest, at.latest) if time)
    known = {
        source: second_pass_from(source, zones.of(source), sorted(times), scope.window, near)
        for source, times in minutes.items()
    }
    open_kinds = sorted({source.log_class == "job" for source, line in known.items() if line is None})
    choices = []
    for passes in product((ALL_FIRST, ALL_SECOND), repeat=len(open_kinds)):
        guess = dict(zip(open_kinds, passes, strict=True))
        choices.append({log: guess[log.log_class == "job"] if line is None else line for log, line in known.items()})
    return choices
