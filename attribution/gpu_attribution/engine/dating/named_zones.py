"""An offset holds only until summer time begins or ends. Where the evidence shows that, a named zone stands in."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo
from functools import cache
from itertools import pairwise
from zoneinfo import ZoneInfo, available_timezones

from gpu_attribution.engine.dating.repeated_hour import is_repeated, steps_back
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import DAY, fixed_zone, in_nearest_year, offset_at

# Times, each with a zone's offset then.
_Offsets = Sequence[tuple[float, int | None]]
_AROUND_THE_JOB = 7 * DAY
_MOST_TRIED = 3
# A rule that this many times fewer zones follow is no rival: Moldova changes an hour before the rest of Europe.
_RARE = 10
_INHABITED = ("Africa/", "America/", "Asia/", "Atlantic/", "Australia/", "Europe/", "Pacific/")


class NamedZones:
    def __init__(self, scope: Scope, sources: Sequence[Source], near: float) -> None:
        self._near, self._described = near, scope.offsets
        system = [source for source in sources if source.log_class != "job"]
        changes: list[_Offsets] = [
            [(before.time, before.offset), (after.time, after.offset)]
            for source in system
            for (_, before), (after, _) in pairwise(source.stretches)
            if before.host == after.host and abs(after.time - near) < _AROUND_THE_JOB
        ]
        self._changes = [
            each for each in (scope.offsets, *changes) if len({offset for _, offset in each} - {None}) == 2
        ]
        walls = {in_nearest_year(wall.replace(tzinfo=UTC), near) for source in system for _, wall in steps_back(source)}
        self._repeated = sorted(wall for wall in walls if abs(wall.timestamp() - near) < 2 * DAY)

    def fitting(self, offset: int | None) -> list[tzinfo]:
        """The zones that have this offset around the job; several only if they change their clocks at different times.

        With None, no time has a zone, and any zone in which the logs' hour repeats puts them in the right order.
        """
        for change in [each for each in self._changes if any(offset == known for _, known in each)][:_MOST_TRIED]:
            if zones := self._with(change, None):
                return zones[:1]
        described: _Offsets = [each for each in self._described if each[1] == offset]
        for wall in self._repeated[:_MOST_TRIED] if offset != 0 else ():
            if zones := self._with(() if offset is None else described or [(self._near, offset)], wall):
                return zones[:1] if offset is None else zones
        return [fixed_zone(offset or 0)]

    def _with(self, offsets: _Offsets, repeated: datetime | None) -> list[tzinfo]:
        alike: defaultdict[int, list[tzinfo]] = defaultdict(list)
        for zone in _named_zones():
            fits = all(offset_at(zone, time) == offset for time, offset in offsets)
            if fits and (repeated is None or is_repeated(repeated.replace(tzinfo=zone))):
                alike[offset_at(zone, self._near + _AROUND_THE_JOB)].append(zone)
        groups = sorted(alike.values(), key=len, reverse=True)
        return [zones[0] for zones in groups if len(zones) * _RARE >= len(groups[0])]


@cache
def _named_zones() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in sorted(available_timezones()) if name.startswith(_INHABITED)]
