"""When summer time ends, one hour is written twice. This works out which pass of that hour a log's lines are in."""

from collections.abc import Iterator, Sequence
from datetime import datetime, tzinfo
from itertools import pairwise
from math import inf

from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.clock import HOUR, in_nearest_year

# The values of `second_pass_from` for a log that is wholly in one pass.
ALL_FIRST, ALL_SECOND = inf, 0.0

# Lines of different hosts or ranks can be this far out of order, through skewed clocks and buffered output.
_MAX_DISORDER_SECONDS = 900
# A job's last line comes this soon before its end, and its first line or its launch this soon after its start.
SOON_SECONDS = 180


def is_repeated(time: datetime) -> bool:
    return time.replace(fold=0).timestamp() < time.replace(fold=1).timestamp()


def steps_back(source: Source) -> Iterator[tuple[int, datetime]]:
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

    repeated = list(filter(is_repeated, (in_zone(_wall_time(source, time)) for time in times)))
    if not repeated:
        return ALL_FIRST
    if line := next((line for line, wall in steps_back(source) if is_repeated(in_zone(wall))), None):
        return line
    if source.log_class != "job":
        return None
    # A job's own log must lie in its window.
    opens, closes = window
    first, second = ([time.replace(fold=fold).timestamp() for time in repeated] for fold in (0, 1))
    if min(second) > closes:
        return ALL_FIRST
    return ALL_SECOND if max(first) < opens or abs(closes - max(second)) <= SOON_SECONDS else None


def _wall_time(source: Source, time: float) -> datetime:
    """A time as the log wrote it."""
    return datetime.fromtimestamp(time, source.zone).replace(tzinfo=None, fold=0)
