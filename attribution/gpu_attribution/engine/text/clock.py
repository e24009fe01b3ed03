"""Converts the timestamps that logs print to seconds since the epoch, without using the host's clock or zone.

This is a first reading, made while a log is scanned. `dating` corrects it once all the evidence is known.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from gpu_attribution.engine.errors import InputError

HOUR, DAY = 3600, 86400
_FRACTIONAL_HOURS = (-9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 9.5, 10.5, 12.75)
# Every offset from UTC that is in use, in seconds, the smallest first.
OFFSETS = tuple(sorted((int(hours * HOUR) for hours in (*range(-12, 15), *_FRACTIONAL_HOURS)), key=abs))

_OFFSET = re.compile(rb"([+-])(\d\d):?(\d\d)?")
_NAMED_OFFSET = re.compile(r"(?:UTC)?([+-])([01]?\d)(?::?([0-5]\d))?")

# Until the year is known, times without one are put in this leap year, in which no GPU job ran.
_PLACEHOLDER_YEAR = 1972
_YEARLESS_BELOW = datetime(1980, 1, 1, tzinfo=UTC).timestamp()

_ENGLISH_MONTHS = dict(zip(b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(), range(1, 13), strict=True))
# The languages that servers are set to. Babel takes seconds to load all that it knows.
_LANGUAGES = (
    "en de de_AT fr es pt it nl sv da nb fi is pl cs sk sl hr hu ro ca et lv lt ru uk be bg sr el tr he ar fa hi th id "
    "ms ja zh ko"
)
_MIN_ABBREVIATION_LENGTH = 3


def parse_zone(name: str) -> tzinfo:
    if name.upper() in ("UTC", "Z"):
        return UTC
    if offset := _NAMED_OFFSET.fullmatch(name):
        shift = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-shift if offset[1] == "-" else shift)
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        advice = "use a name such as Europe/Paris, or an offset such as +02:00"
        raise InputError(f"unknown time zone {name!r}; {advice}") from error


def fixed_zone(offset: float) -> tzinfo:
    """The zone that is always this many seconds ahead of UTC."""
    return timezone(timedelta(seconds=offset)) if offset else UTC


def offset_at(zone: tzinfo, time: float) -> int:
    """By how many seconds the zone is ahead of UTC at that time."""
    return int((datetime.fromtimestamp(time, zone).utcoffset() or timedelta()).total_seconds())


def written_offset(text: bytes) -> int | None:
    """The seconds in a timestamp's `+02:00`; None for `Z` or `UTC`."""
    if not (offset := _OFFSET.search(text)):
        return None
    seconds = int(offset[2]) * HOUR + int(offset[3] or 0) * 60
    return -seconds if offset[1] == b"-" else seconds


def is_yearless(time: float) -> bool:
    """Whether a time is still in the placeholder year."""
    return time < _YEARLESS_BELOW


def to_datetime(time: float | None) -> datetime | None:
    return None if time is None or is_yearless(time) else datetime.fromtimestamp(time, UTC)


def iso_time(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def in_nearest_year(stamp: datetime, near: float) -> datetime:
    """The same date and time of day, in the year that brings it closest to `near`."""
    year = datetime.fromtimestamp(near, UTC).year
    choices = []
    for candidate in (year, year - 1, year + 1, year - year % 4):
        with suppress(ValueError):  # 29 February
            choices.append(stamp.replace(year=candidate))
    return min(choices, key=lambda choice: abs(choice.timestamp() - near), default=stamp)


class Clock(NamedTuple):
    """Reads times without a zone in `zone`, and takes a missing year from `near`."""

    zone: tzinfo
    near: float | None = None

    def read(self, parts: Mapping[str, bytes | None]) -> float | None:
        """The time in a timestamp's named groups; None for an impossible or ambiguous date, or an unset clock."""
        if epoch := parts.get("epoch"):
            return None if is_yearless(int(epoch)) else float(epoch)
        hour, minute, second = (int(parts.get(name) or 0) for name in ("hour", "minute", "second"))
        if half := parts.get("half"):
            hour = hour % 12 + (12 if half == b"PM" else 0)
        written_zone, year = parts.get("zone"), parts.get("year")
        try:
            zone = fixed_zone(written_offset(written_zone) or 0) if written_zone else self.zone
            stamp = datetime(_PLACEHOLDER_YEAR, *_month_and_day(parts), hour, minute, second, tzinfo=zone)
            if not year:
                return (stamp if self.near is None else in_nearest_year(stamp, self.near)).timestamp()
            full_year = int(year) + (2000 if len(year) == 2 else 0)
            return stamp.replace(year=full_year).timestamp() if 1980 < full_year < 2200 else None
        except ValueError:
            return None


def _month_and_day(parts: Mapping[str, bytes | None]) -> tuple[int, int]:
    """The month is 0 if it is not known, as in 07/06/2026 where either number may be the day."""
    if "one" not in parts:
        name = parts["month"] or b"0"
        month = int(name) if name.isdigit() else _ENGLISH_MONTHS.get(name) or _month_in_any_language(name)
        return month, int(parts.get("day") or 0)
    low, high = sorted(int(parts[name] or 0) for name in ("one", "other"))
    return low if low == high or high > 12 else 0, high


@lru_cache(maxsize=256)
def _month_in_any_language(name: bytes) -> int:
    """0 for a word that names no month, or names different months in different languages."""
    word, names = _normalise_month(name.decode(errors="replace")), _month_names()
    months = names.get(word, set())
    # The C library shortens some names further than Babel's data, CLDR, does.
    if not months and len(word) >= _MIN_ABBREVIATION_LENGTH:
        months = {month for known, numbers in names.items() if known.startswith(word) for month in numbers}
    return min(months) if len(months) == 1 else 0


@cache
def _month_names() -> dict[str, set[int]]:
    from babel import Locale

    names: dict[str, set[int]] = {}
    for language, context, width in product(_LANGUAGES.split(), ("format", "stand-alone"), ("abbreviated", "wide")):
        for number, name in Locale.parse(language).months[context][width].items():
            names.setdefault(_normalise_month(name), set()).add(number)
    return names


def _normalise_month(name: str) -> str:
    return name.casefold().rstrip(".").lstrip("0")
