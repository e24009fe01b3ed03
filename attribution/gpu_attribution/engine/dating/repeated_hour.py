"""When summer time ends, an hour is written twice. Works out which pass of it a log's lines are in."""

from collections.abc import Iterator, Sequence
from datetime import datetime, tzinfo
from itertools import pairwise
from math import inf

from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.clock import HOUR, in_nearest_year

# The line from which a log is in the second pass.
ALL_FIRST, ALL_SECOND = inf, 0.0

# Hosts' clocks differ by less than this, and a rank's output is held back for less.
_OUT_OF_ORDER = 900
_ENDS_WITH_THE_JOB = 180


def is_repeated(time: datetime) -> bool:
    return time.replace(fold=0).timestamp() < time.replace(fold=1).timestamp()


def wall_time(source: Source, time: float) -> datetime:
    """A time as the log wrote it."""
    return datetime.fromtimestamp(time, source.zone).replace(tzinfo=None, fold=0)


def steps_back(source: Source) -> Iterator[tuple[int, datetime]]:
    """The lines at which the log's clock goes back by at most an hour, with their written times."""
    for (_, before), (after, _) in pairwise(source.stretches):
        one_writer = before.host == after.host and source.log_class != "job"
        back = (wall_time(source, before.time) - wall_time(source, after.time)).total_seconds()
        if not (before.has_zone or after.has_zone) and (0 if one_writer else _OUT_OF_ORDER) < back <= HOUR:
            yield after.line, wall_time(source, after.time)


def second_pass_from(
    source: Source, zone: tzinfo, times: Sequence[float], window: tuple[float, float], near: float
) -> float | None:
    """None if one of `times`, the log's own, is in a repeated hour and nothing shows which pass that is."""

    def local(wall: datetime) -> datetime:
        return in_nearest_year(wall.replace(tzinfo=zone), near)

    repeated = [time for time in (local(wall_time(source, time)) for time in times) if is_repeated(time)]
    if not repeated:
        return ALL_FIRST
    if line := next((line for line, wall in steps_back(source) if is_repeated(local(wall))), None):
        return line
    if source.log_class != "job":
        return None
    opens, closes = window
    first, second = ([time.replace(fold=fold).timestamp() for time in repeated] for fold in (0, 1))
    if min(second) > closes:
        return ALL_FIRST
    return ALL_SECOND if max(first) < opens or abs(closes - max(second)) <= _ENDS_WITH_THE_JOB else None
