"""Infers the zone of the scheduler's times, and of each log, where no setting states one."""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from functools import partial
from math import inf
from typing import NamedTuple

from gpu_attribution.engine.dating.named_zones import NamedZones
from gpu_attribution.engine.extract.lines import ENDS_ATTEMPT
from gpu_attribution.engine.model.events import Event, Source
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import HOUR, OFFSETS, fixed_zone, offset_at

# A fact with this tag is a node's record that it started the job named in the field `job`.
JOB_LAUNCHED = "job-launched"
# A job's last line comes this soon before its end, and its first line or its launch this soon after its start.
_SOON = 180
# How far outside the window a line may lie in the zone that other evidence shows, and in one that is only tried.
_SKEW, _ROUNDING = 900, 60
_MOST_GUESSES = 3
# A log that spans less fits too many zones to show one.
_SHORTEST_SPAN = 600
_WIDEST_GAP = 26 * HOUR


class Zones(NamedTuple):
    """One plausible answer."""

    scheduler: tzinfo
    job_logs: tzinfo
    system_logs: tzinfo
    # The system logs with evidence of their own.
    own: Mapping[Source, tzinfo] = {}

    def of(self, source: Source) -> tzinfo:
        if source.zone_stated:
            return source.zone
        return self.job_logs if source.log_class == "job" else self.own.get(source, self.system_logs)


def plausible_zones(scope: Scope, sources: Sequence[Source], events: Sequence[Event], near: float) -> list[Zones]:
    """More than one only where the evidence conflicts."""
    default = scope.timezone
    if scope.timezone_stated:
        return [Zones(default, default, default)]
    system = [source for source in sources if source.log_class != "job"]
    requeued = _was_requeued(scope, events)
    fit = _Fit(scope, [source for source in sources if source.log_class == "job"], requeued)
    shown = {source: offset for source in system if (offset := _offset_near(source, near)) is not None}
    launched = {} if scope.window_is_zoneless or requeued else _by_launch(scope, events)
    own = _by_host(system, shown) | launched
    sites: Sequence[int | None] = _site_offsets(scope, sources, [*shown.values(), *launched.values()], near)
    named = NamedZones(scope, sources, near)
    answers = []
    for site in sites or [None]:
        for scheduler, job in fit.best(site or 0):
            # Nodes keep the scheduler's time if it writes local times, and else that of the jobs that they run.
            nodes = site if site is not None else scheduler if scope.window_is_zoneless else job
            unknown = site is None and scope.window_is_zoneless and scheduler == job == 0
            for named_zone in named.fitting(None if unknown else nodes):
                zone = partial(_in_or_fixed, named_zone, nodes)
                answers.append(Zones(zone(scheduler), zone(job), zone(nodes), {s: zone(o) for s, o in own.items()}))
    return answers


def _in_or_fixed(site: tzinfo, site_offset: int, offset: int) -> tzinfo:
    return site if offset == site_offset else fixed_zone(offset)


def _offset_near(source: Source, near: float) -> int | None:
    """The offset that a log writes around the job's time. Exports of the journal are in UTC wherever they are from."""
    stretches = [each for each in source.stretches if each.first.offset is not None]
    nearest = min(stretches, key=lambda each: max(each.first.time - near, near - each.last.time), default=None)
    offset = nearest.first.offset if nearest else None
    return None if offset == 0 and source.format == "journal" else offset


def _site_offsets(scope: Scope, sources: Sequence[Source], shown: list[int], near: float) -> list[int]:
    """The offsets that the cluster may keep. Log shippers write UTC, so it counts least."""
    described = [offset for _, offset in scope.offsets[-1:]]
    offsets = [*described, *sorted((each for each in shown if each or not described), key=lambda each: not each)]
    of_the_job = (_offset_near(source, near) for source in sources if source.log_class == "job")
    return list(dict.fromkeys(offsets or filter(None, of_the_job)))


def _by_host(logs: Sequence[Source], shown: Mapping[Source, int]) -> dict[Source, int]:
    """A host writes all its logs in one zone."""
    of_host = {source.hosts: offset for source, offset in shown.items() if len(source.hosts) == 1 and offset}
    return {source: of_host[source.hosts] for source in logs if source.hosts in of_host}


def _by_launch(scope: Scope, events: Sequence[Event]) -> dict[Source, int]:
    """A node's record of starting the job shows its offset."""
    start = scope.workload.start
    found: dict[Source, int] = {}
    if start is None:
        return {}
    for event in events:
        if JOB_LAUNCHED in event.tags and event.fields.get("job") in scope.job_ids and event.count == 1:
            source, time = event.source, event.first.time
            if time is not None and not source.zone_stated and not any(stamp.has_zone for stamp in source.stamps):
                late = _wall(time, source.zone) - start.timestamp()
                found.update((source, offset) for offset in OFFSETS if abs(late - offset) <= _SOON)
    return found


def _was_requeued(scope: Scope, events: Sequence[Event]) -> bool:
    """Lines outside the window are then likelier another attempt's than written in another zone."""
    if (scope.workload.attempt or 1) > 1 or scope.next_attempt_start is not None:
        return True
    ended_by_itself = (scope.workload.state or "").upper() in ("FAILED", "COMPLETED", "RUNNING")
    return ended_by_itself and any(ENDS_ATTEMPT in event.tags for event in events)


def _wall(time: float, zone: tzinfo) -> float:
    """The time as it was written, counted as if it were UTC."""
    return time + offset_at(zone, time)


class _Fit:
    """A job writes its log between its start and its end, which shows by how much their zones differ."""

    def __init__(self, scope: Scope, logs: Sequence[Source], requeued: bool) -> None:
        self._scope, self._requeued = scope, requeued
        start, end = (time.timestamp() if time else None for time in (scope.workload.start, scope.workload.end))
        if scope.window_is_zoneless:
            start, end = (time and _wall(time, scope.timezone) for time in (start, end))
        self._start, self._end = start or -inf, end or inf
        stamps = [
            (stretch.first, source)
            for source in (logs if start or end else ())
            for stretch in source.stretches
            if self._start - _WIDEST_GAP < stretch.first.time < self._end + _WIDEST_GAP
        ]
        self._fixed = {int(stamp.time) for stamp, source in stamps if stamp.has_zone or source.zone_stated}
        local = {
            (int(stamp.time), source.zone) for stamp, source in stamps if not (stamp.has_zone or source.zone_stated)
        }
        self._local = {_wall(time, zone) for time, zone in local}

    def best(self, site: int) -> list[tuple[int, int]]:
        """The offsets of the scheduler's times and of the job's logs. Containers mostly keep UTC."""
        zoneless = self._scope.window_is_zoneless
        usual = [(site, site), (site, 0), *([(0, site), (0, 0)] if zoneless else [])]
        likeliest = max(usual, key=lambda pair: self._is_inside(pair, _SKEW) + self._ends_with_the_job(pair))
        if self._is_inside(likeliest, _SKEW) or self._requeued:
            return [likeliest]
        tried = [(site, offset) for offset in OFFSETS]
        if zoneless:
            tried = [(offset, site) for offset in OFFSETS] + tried + [(offset, offset) for offset in OFFSETS]
        inside = [pair for pair in dict.fromkeys(tried) if self._is_inside(pair, _ROUNDING)]
        begin, end = (list(filter(test, inside)) for test in (self._begins_with_the_job, self._ends_with_the_job))
        both = [pair for pair in end if pair in begin]
        # A log that other runs append to is not inside the window either, but has a line at the job's end.
        if self._ends_with_the_job(likeliest) and not both:
            return [likeliest]
        if end:
            return self._distinct(both or end)
        times = self._times(likeliest)
        if (
            len(fitting := self._distinct(begin or inside)) <= _MOST_GUESSES
            and max(times) - min(times) >= _SHORTEST_SPAN
        ):
            return sorted(fitting, key=lambda pair: -max(self._times(pair))) or [likeliest]
        return [likeliest]

    def _distinct(self, pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """With no zoneless time to show otherwise, the job's logs are taken to be in the scheduler's zone."""
        return pairs if self._local else list(dict.fromkeys((scheduler, scheduler) for scheduler, _ in pairs))

    def _times(self, pair: tuple[int, int]) -> list[float]:
        """On the clock that the window is written in."""
        ahead = pair[0] if self._scope.window_is_zoneless else 0
        return [*(time + ahead for time in self._fixed), *(time - pair[1] + ahead for time in self._local)]

    def _is_inside(self, pair: tuple[int, int], slack: float) -> bool:
        return all(self._start - slack <= time <= self._end + slack for time in self._times(pair))

    def _ends_with_the_job(self, pair: tuple[int, int]) -> bool:
        return any(-_ROUNDING <= self._end - time <= _SOON for time in self._times(pair))

    def _begins_with_the_job(self, pair: tuple[int, int]) -> bool:
        return min(self._times(pair)) - self._start <= _SOON
