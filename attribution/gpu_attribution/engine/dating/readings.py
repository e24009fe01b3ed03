"""Lists the plausible readings of the evidence's times. Nearly always there is one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timezone, tzinfo
from itertools import islice, product
from typing import Literal, NamedTuple

from gpu_attribution.engine.dating.repeated_hour import ALL_FIRST, ALL_SECOND, second_pass_from
from gpu_attribution.engine.dating.years import BOOT, Years, plausible_years, reference_time
from gpu_attribution.engine.dating.zones import Zones, plausible_zones
from gpu_attribution.engine.extract.logs import Extraction
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import HOUR, offset_at

# What the evidence may leave open.
Question = Literal["zone", "year", "hour"]

# The rules run once for each.
_MOST_READINGS = 12


class SourceClock(NamedTuple):
    """How to read the times of one source that state no zone or no year."""

    zone: tzinfo
    # From which line on to add how many years. Where empty, a time without one takes the nearest year.
    years: Sequence[tuple[int, int]] = ()
    # The line from which a time in the repeated hour is in its second pass.
    second_pass_from: float = ALL_FIRST


@dataclass(frozen=True)
class TimeReading:
    scope: Scope
    clocks: Mapping[Source, SourceClock]
    near: float
    # Its answer to each question, as an index among the plausible answers.
    answers: Mapping[Question, object]


def plausible_readings(scope: Scope, found: Extraction) -> list[TimeReading]:
    """The likeliest is first."""
    return list(islice(_readings(scope, found), _MOST_READINGS))


def _readings(scope: Scope, found: Extraction) -> Iterator[TimeReading]:
    near = reference_time(scope, found.sources, found.events, found.progress)
    opens = scope.workload.start.timestamp() if scope.workload.start else near
    all_years = _years(found, opens, near)
    all_zones = plausible_zones(scope, found.sources, found.events, near)
    for (zone_number, zones), (year_number, years) in product(enumerate(all_zones), enumerate(all_years)):
        for window_number, moved in enumerate(_windows(scope, zones.scheduler)):
            for pass_number, passes in enumerate(_passes(found, zones, moved.window, near)):
                clocks = {
                    source: SourceClock(zones.of(source), years.get(source, ()), passes.get(source, ALL_FIRST))
                    for source in found.sources
                }
                hour = window_number, pass_number
                yield TimeReading(moved, clocks, near, {"zone": zone_number, "year": year_number, "hour": hour})


def _years(found: Extraction, opens: float, closes: float) -> list[Years]:
    logs: defaultdict[str, list[Source]] = defaultdict(list)
    for source in found.sources:
        if source.log_class != "job":
            logs[source.log].append(source)
    boots = [(event.source, at.time) for event in found.events if BOOT in event.tags for at in event.occurrences]
    of_each = list(filter(None, (plausible_years(parts, opens, closes, boots) for parts in logs.values())))
    return [
        {source: years for answers in of_each for source, years in answers[min(number, len(answers) - 1)].items()}
        for number in range(max(map(len, of_each), default=1))
    ]


def _windows(scope: Scope, zone: tzinfo) -> Iterator[Scope]:
    """The scope with the scheduler's zoneless times read in `zone`, in each pass of a repeated hour that can be."""
    workload = scope.workload
    if not scope.window_is_zoneless:
        yield scope
        return

    def move(time: datetime | None, fold: int) -> datetime | None:
        return time and time.astimezone(scope.timezone).replace(tzinfo=zone, fold=fold).astimezone(UTC)

    def move_seconds(time: float | None, fold: int) -> float | None:
        moved = move(datetime.fromtimestamp(time, UTC), fold) if time else None
        return moved.timestamp() if moved else None

    windows = {
        (move(workload.start, first), move(workload.end, last)): last for first, last in ((1, 1), (0, 1), (0, 0))
    }
    in_order = [(start, end) for start, end in reversed(windows) if not (start and end and end < start)]
    for start, end in in_order or list(windows)[:1]:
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


def _passes(found: Extraction, zones: Zones, window: tuple[float, float], near: float) -> list[dict[Source, float]]:
    """Logs that do not show their pass are moved together: the job's, and the systems'."""
    changing = {zone for zone in set(map(zones.of, found.sources)) if not isinstance(zone, timezone)}
    times: defaultdict[Source, set[float]] = defaultdict(set)
    if changing := {zone for zone in changing if _goes_back_around(zone, near)}:
        lines = [(event.source, at) for event in found.events for at in event.occurrences]
        for source, at in (*lines, *((mark.source, mark.at) for mark in found.progress)):
            if zones.of(source) in changing and not all(stamp.has_zone for stamp in source.stamps):
                times[source].update(time // 60 * 60 for time in (at.earliest, at.latest) if time)
    known = {
        source: second_pass_from(source, zones.of(source), sorted(own), window, near) for source, own in times.items()
    }
    open_kinds = sorted({source.log_class == "job" for source, line in known.items() if line is None})
    guesses = (
        dict(zip(open_kinds, each, strict=True)) for each in product((ALL_FIRST, ALL_SECOND), repeat=len(open_kinds))
    )
    return [
        {source: guess[source.log_class == "job"] if line is None else line for source, line in known.items()}
        for guess in guesses
    ]


def _goes_back_around(zone: tzinfo, time: float) -> bool:
    return offset_at(zone, time - 48 * HOUR) > offset_at(zone, time + 48 * HOUR)
