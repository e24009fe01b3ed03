"""Infers the zone of the scheduler's times, and of each log, where no setting states one.

1. The *site's offset* from UTC is taken from timestamps that write one, and from nodes' records of launching the job.
2. `_WindowFit` finds the offsets of the scheduler and of the job's logs that put those logs inside the job's window.
3. An offset holds only until summer time begins or ends. Where the evidence shows such a change, `_NamedZones` replaces
   the offset with a named zone that changes then.
4. When summer time ends, one hour is written twice. `second_pass_from` works out which pass a log's lines are in.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, tzinfo
from functools import cache
from itertools import pairwise
from math import inf
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from gpu_attribution.engine.correlate.tolerances import MAX_ZONE_DIFFERENCE
from gpu_attribution.engine.extract.lines import ENDS_ATTEMPT
from gpu_attribution.engine.model.events import Event, Source
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import DAY, HOUR, OFFSETS, fixed_zone, in_nearest_year, offset_at

# A fact with this tag is a node's record that it started the job named in the field `job`.
JOB_LAUNCHED = "job-launched"
# The values of `second_pass_from` for a log that is wholly in one pass.
ALL_FIRST, ALL_SECOND = inf, 0.0

# Lines of different hosts or ranks can be this far out of order, through skewed clocks and buffered output.
_MAX_DISORDER_SECONDS = 900
# A job's last line comes this soon before its end, and its first line or its launch this soon after its start.
_SOON_SECONDS = 180
# How far outside the window a line may lie in a zone that other evidence shows, and in a zone that is only guessed.
_SKEW_SLACK, _ROUNDING_SLACK = 900, 60
_MAX_GUESSES = 3
# A log that spans less time than this fits too many zones to show one.
_MIN_SPAN_SECONDS = 600
_AROUND_THE_JOB = 7 * DAY
# A summer-time rule that this many times fewer zones follow is ignored: Moldova changes an hour before its neighbours.
_RARITY_FACTOR = 10
_INHABITED = ("Africa/", "America/", "Asia/", "Atlantic/", "Australia/", "Europe/", "Pacific/")

# Times, each with the offset that a zone had then.
_KnownOffsets = Sequence[tuple[float, int | None]]
# The offset of the scheduler's times, and that of the job's logs.
_OffsetPair = tuple[int, int]


class Zones(NamedTuple):
    """One plausible choice of zones."""

    scheduler: tzinfo
    job_logs: tzinfo
    system_logs: tzinfo
    # The system logs that have evidence of their own zone.
    by_source: Mapping[Source, tzinfo] = {}

    def of(self, source: Source) -> tzinfo:
        if source.zone_stated:
            return source.zone
        return self.job_logs if source.log_class == "job" else self.by_source.get(source, self.system_logs)


def plausible_zones(scope: Scope, sources: Sequence[Source], events: Sequence[Event], near: float) -> list[Zones]:
    """There is more than one choice only where the evidence conflicts. `near` is roughly when the job ran."""
    if scope.timezone_stated:
        return [Zones(scope.timezone, scope.timezone, scope.timezone)]
    job_logs = [source for source in sources if source.log_class == "job"]
    system_logs = [source for source in sources if source.log_class != "job"]
    requeued = _was_requeued(scope, events)
    written = {source: offset for source in system_logs if (offset := _written_offset(source, near)) is not None}
    launched = {} if scope.window_is_zoneless or requeued else _offsets_by_launch(scope, events)
    by_source = _offsets_by_host(system_logs, written) | launched
    sites: Sequence[int | None] = _site_offsets(scope, job_logs, [*written.values(), *launched.values()], near)
    fit, named_zones = _WindowFit(scope, job_logs, requeued), _NamedZones(scope, system_logs, near)
    choices = []
    for site in sites or [None]:
        for scheduler, job in fit.best(site or 0):
            # Nodes keep the scheduler's time if that writes local times, and otherwise the time of their jobs.
            usual = scheduler if scope.window_is_zoneless else job
            nodes = usual if site is None else site
            is_unknown = site is None and scope.window_is_zoneless and scheduler == job == 0
            for site_zone in named_zones.with_offset(None if is_unknown else nodes):
                zones = {offset: fixed_zone(offset) for offset in (scheduler, job, *by_source.values())}
                zones[nodes] = site_zone
                own_zones = {source: zones[offset] for source, offset in by_source.items()}
                choices.append(Zones(zones[scheduler], zones[job], site_zone, own_zones))
    return choices


def _written_offset(source: Source, near: float) -> int | None:
    """The offset that a log writes around the job's time. A journal's UTC shows nothing, because all exports use it."""
    stretches = [each for each in source.stretches if each.first.offset is not None]
    nearest = min(stretches, key=lambda each: max(each.first.time - near, near - each.last.time), default=None)
    offset = nearest.first.offset if nearest else None
    return None if offset == 0 and source.format == "journal" else offset


def _site_offsets(scope: Scope, job_logs: Sequence[Source], of_nodes: list[int], near: float) -> list[int]:
    """The offsets that the cluster may use, the likeliest first. UTC counts least, because log shippers write it."""
    offsets = [offset for offset in of_nodes if offset]
    if scope.offsets:
        offsets.insert(0, scope.offsets[-1][1])
    elif 0 in of_nodes:
        offsets.append(0)
    return list(dict.fromkeys(offsets or filter(None, (_written_offset(source, near) for source in job_logs))))


def _offsets_by_host(logs: Sequence[Source], written: Mapping[Source, int]) -> dict[Source, int]:
    """A host writes all its logs in one zone, so one log's offset holds for the others."""
    by_host = {source.hosts: offset for source, offset in written.items() if len(source.hosts) == 1 and offset}
    return {source: by_host[source.hosts] for source in logs if source.hosts in by_host}


def _offsets_by_launch(scope: Scope, events: Sequence[Event]) -> dict[Source, int]:
    """A node logs the job's launch at the job's start, so the difference between the two is its offset."""
    start = scope.workload.start
    if start is None:
        return {}
    found: dict[Source, int] = {}
    for event in events:
        if JOB_LAUNCHED in event.tags and event.fields.get("job") in scope.job_ids and event.count == 1:
            source, time = event.source, event.first.time
            if time is not None and not source.zone_stated and not any(stamp.has_zone for stamp in source.stamps):
                difference = _as_written(time, source.zone) - start.timestamp()
                found.update((source, offset) for offset in OFFSETS if abs(difference - offset) <= _SOON_SECONDS)
    return found


def _was_requeued(scope: Scope, events: Sequence[Event]) -> bool:
    """After a requeue, lines outside the window are more likely another attempt's than written in another zone."""
    if (scope.workload.attempt or 1) > 1 or scope.next_attempt_start is not None:
        return True
    ended_by_itself = (scope.workload.state or "").upper() in ("FAILED", "COMPLETED", "RUNNING")
    return ended_by_itself and any(ENDS_ATTEMPT in event.tags for event in events)


def _as_written(time: float, zone: tzinfo) -> float:
    """The wall-clock time in that zone, counted as if it were UTC."""
    return time + offset_at(zone, time)


class _WindowFit:
    """A job writes its log between its start and its end, which shows by how much their zones differ."""

    def __init__(self, scope: Scope, logs: Sequence[Source], requeued: bool) -> None:
        self._is_zoneless, self._requeued = scope.window_is_zoneless, requeued
        start, end = (time.timestamp() if time else None for time in (scope.workload.start, scope.workload.end))
        if self._is_zoneless:
            start, end = (time and _as_written(time, scope.timezone) for time in (start, end))
        self._start, self._end = start or -inf, end or inf
        # The logs' times whose zone is known, and the others as they were written.
        self._zoned_times: set[float] = set()
        self._written_times: set[float] = set()
        if not (start or end):
            return
        for source in logs:
            for stamp, _ in source.stretches:
                if not self._start - MAX_ZONE_DIFFERENCE < stamp.time < self._end + MAX_ZONE_DIFFERENCE:
                    continue
                if stamp.has_zone or source.zone_stated:
                    self._zoned_times.add(int(stamp.time))
                else:
                    self._written_times.add(_as_written(int(stamp.time), source.zone))

    def best(self, site: int) -> list[_OffsetPair]:
        """The pairs that fit best. The site's offset and UTC are tried first, because containers mostly keep UTC."""
        usual = [(site, site), (site, 0)]
        if self._is_zoneless:
            usual += [(0, site), (0, 0)]
        likeliest = max(usual, key=lambda pair: self._is_inside(pair, _SKEW_SLACK) + self._ends_with_job(pair))
        if self._is_inside(likeliest, _SKEW_SLACK) or self._requeued:
            return [likeliest]
        guesses = [(site, offset) for offset in OFFSETS]
        if self._is_zoneless:
            guesses = [(offset, site) for offset in OFFSETS] + guesses + [(offset, offset) for offset in OFFSETS]
        inside = [pair for pair in dict.fromkeys(guesses) if self._is_inside(pair, _ROUNDING_SLACK)]
        fits_start = [pair for pair in inside if min(self._times(pair)) - self._start <= _SOON_SECONDS]
        fits_end = list(filter(self._ends_with_job, inside))
        fits_both = [pair for pair in fits_end if pair in fits_start]
        # A log that other runs append to is not inside the window either, but it has a line at the job's end.
        if self._ends_with_job(likeliest) and not fits_both:
            return [likeliest]
        if fits_end:
            return self._distinct(fits_both or fits_end)
        times, fitting = self._times(likeliest), self._distinct(fits_start or inside)
        if 0 < len(fitting) <= _MAX_GUESSES and max(times) - min(times) >= _MIN_SPAN_SECONDS:
            return sorted(fitting, key=lambda pair: -max(self._times(pair)))
        return [likeliest]

    def _distinct(self, pairs: list[_OffsetPair]) -> list[_OffsetPair]:
        """If no time in the job's logs lacks a zone, their offset does not matter, and is set to the scheduler's."""
        return pairs if self._written_times else list(dict.fromkeys((scheduler, scheduler) for scheduler, _ in pairs))

    def _times(self, pair: _OffsetPair) -> list[float]:
        """The logs' times under these offsets, on the clock that the window is written in."""
        scheduler, job = pair
        shift = scheduler if self._is_zoneless else 0
        return [*(time + shift for time in self._zoned_times), *(time - job + shift for time in self._written_times)]

    def _is_inside(self, pair: _OffsetPair, slack: float) -> bool:
        return all(self._start - slack <= time <= self._end + slack for time in self._times(pair))

    def _ends_with_job(self, pair: _OffsetPair) -> bool:
        return any(-_ROUNDING_SLACK <= self._end - time <= _SOON_SECONDS for time in self._times(pair))


class _NamedZones:
    """Finds the named zones that change their clocks when the evidence shows a change."""

    def __init__(self, scope: Scope, system_logs: Sequence[Source], near: float) -> None:
        self._near, self._scheduler_offsets = near, scope.offsets
        pairs: list[_KnownOffsets] = [scope.offsets]
        repeated: set[datetime] = set()
        for source in system_logs:
            for (_, before), (after, _) in pairwise(source.stretches):
                if before.host == after.host and abs(after.time - near) < _AROUND_THE_JOB:
                    pairs.append([(before.time, before.offset), (after.time, after.offset)])
            repeated.update(in_nearest_year(wall.replace(tzinfo=UTC), near) for _, wall in _steps_back(source))
        # Where the written offset changes, and the wall-clock times at which a log without offsets steps back.
        self._changes = [pair for pair in pairs if len({offset for _, offset in pair} - {None}) == 2]
        self._repeated = sorted(wall for wall in repeated if abs(wall.timestamp() - near) < 2 * DAY)

    def with_offset(self, offset: int | None) -> list[tzinfo]:
        """The zones that have this offset around the job; several only if they change their clocks at different times.

        None means that no time has a zone. Then any zone in which the logs' hour repeats puts them in the right order.
        """
        changes = [change for change in self._changes if any(offset == known for _, known in change)]
        for change in changes[:_MAX_GUESSES]:
            if zones := self._matching(change, None):
                return zones[:1]
        if offset == 0:
            return [UTC]
        known: _KnownOffsets = []
        if offset is not None:
            known = [each for each in self._scheduler_offsets if each[1] == offset] or [(self._near, offset)]
        for wall in self._repeated[:_MAX_GUESSES]:
            if zones := self._matching(known, wall):
                return zones[:1] if offset is None else zones
        return [fixed_zone(offset or 0)]

    def _matching(self, offsets: _KnownOffsets, repeated: datetime | None) -> list[tzinfo]:
        """One zone for each common rule that has those offsets, and in which that time occurs twice."""
        zones = [zone for zone in _all_named_zones() if all(offset_at(zone, time) == ahead for time, ahead in offsets)]
        if repeated:
            zones = [zone for zone in zones if _is_repeated(repeated.replace(tzinfo=zone))]
        by_rule = group_by(zones, lambda zone: offset_at(zone, self._near + _AROUND_THE_JOB))
        groups = sorted(by_rule.values(), key=len, reverse=True)
        return [group[0] for group in groups if len(group) * _RARITY_FACTOR >= len(groups[0])]


@cache
def _all_named_zones() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in sorted(available_timezones()) if name.startswith(_INHABITED)]


def _is_repeated(time: datetime) -> bool:
    return time.replace(fold=0).timestamp() < time.replace(fold=1).timestamp()


def _steps_back(source: Source) -> Iterator[tuple[int, datetime]]:
    """The lines at which the log's clock goes back by at most an hour, with their times as written."""
    for (_, before), (after, _) in pairwise(source.stretches):
        has_one_writer = before.host == after.host and source.log_class != "job"
        back = (_wall_time(source, before.time) - _wall_time(source, after.time)).total_seconds()
        if not (before.has_zone or after.has_zone) and (0 if has_one_writer else _MAX_DISORDER_SECONDS) < back <= HOUR:
            yield after.line, _wall_time(source, after.time)


def second_pass_from(
    source: Source, zone: tzinfo, times: Sequence[float], window: tuple[float, float], near: float
) -> float | None:
    """The line at which the second pass starts. None if one of the log's `times` is repeated and nothing shows that."""

    def in_zone(wall: datetime) -> datetime:
        return in_nearest_year(wall.replace(tzinfo=zone), near)

    repeated = list(filter(_is_repeated, (in_zone(_wall_time(source, time)) for time in times)))
    if not repeated:
        return ALL_FIRST
    if line := next((line for line, wall in _steps_back(source) if _is_repeated(in_zone(wall))), None):
        return line
    if source.log_class != "job":
        return None
    # A job's own log must lie in its window.
    opens, closes = window
    first, second = ([time.replace(fold=fold).timestamp() for time in repeated] for fold in (0, 1))
    if min(second) > closes:
        return ALL_FIRST
    return ALL_SECOND if max(first) < opens or abs(closes - max(second)) <= _SOON_SECONDS else None


def _wall_time(source: Source, time: float) -> datetime:
    """A time as the log wrote it."""
    return datetime.fromtimestamp(time, source.zone).replace(tzinfo=None, fold=0)
