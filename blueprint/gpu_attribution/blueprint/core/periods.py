"""Parses lengths of time (90s, 1h30m, 7d), and the period between `--since` and `--until`."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator

from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import shorten

HOUR, DAY = 3600, 86400
DEFAULT_LENGTH = timedelta(days=30)
FIRST_YEAR, LAST_YEAR = 1990, 2199
_UNITS = {"s": 1, "m": 60, "h": HOUR, "d": DAY, "w": 7 * DAY}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,6})?)([smhdw])"
_MAX_DURATION = timedelta(days=3660)


def parse_duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    text = "0s" if str(value) == "0" else str(value).replace(" ", "").lower()
    if not re.fullmatch(f"(?:{_PART}){{1,5}}", text):
        raise ValueError("should be a length of time, such as 90s, 15m, 24h or 7d")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    if seconds > _MAX_DURATION.total_seconds():
        raise ValueError("should be ten years or less")
    return timedelta(seconds=seconds)


Duration = Annotated[timedelta, BeforeValidator(parse_duration)]


class Period(NamedTuple):
    """In seconds since the epoch; `until` is exclusive."""

    since: int
    until: int

    @property
    def seconds(self) -> int:
        return self.until - self.since

    def overlap(self, start: float, end: float) -> float:
        return max(0, min(end, self.until) - max(start, self.since))


def parse_period(
    since: str | None, until: str | None, length: timedelta = DEFAULT_LENGTH, now: float | None = None
) -> Period:
    """Each bound is an age such as 7d, or an ISO date or time, in UTC unless it says. Raises WrongCall."""
    now = time.time() if now is None else now
    end = int(now) + 1 if until is None else parse_time_bound("until", until, now)
    start = end - int(length.total_seconds()) if since is None else parse_time_bound("since", since, now)
    if start >= end:
        raise WrongCall(f"since: should be before {'now' if until is None else 'until'}")
    return Period(start, end)


def parse_time_bound(name: str, text: str, now: float) -> int:
    with suppress(ValueError):
        return int(now - parse_duration(text).total_seconds())
    with suppress(ValueError):
        moment = datetime.fromisoformat(text.strip())
        if FIRST_YEAR <= moment.year <= LAST_YEAR:
            return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    raise WrongCall(f"{name}: {shorten(text, 40)!r} is not an age such as 30d, or a date such as 2026-03-01")


def as_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
