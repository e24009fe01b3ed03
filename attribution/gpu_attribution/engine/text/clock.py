"""Turns the timestamps that logs print into seconds since the epoch, without asking the host's clock.

This is a first reading, made while a log is scanned. `dating` corrects it once all the evidence is known.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from gpu_attribution.engine.errors import InputError

HOUR, DAY = 3600, 86400

_OFFSET = re.compile(rb"([+-])(\d\d):?(\d\d)?")
_NAMED_OFFSET = re.compile(r"(?:UTC)?([+-])([01]?\d)(?::?([0-5]\d))?")

# Until a year is known, times without one are put in this (leap) year, which no GPU job ran in.
_PLACEHOLDER_YEAR = 1972
_YEARLESS_BELOW = datetime(1980, 1, 1, tzinfo=UTC).timestamp()


def parse_zone(name: str) -> tzinfo:
    if name.upper() in ("UTC", "Z"):
        return UTC
    if offset := _NAMED_OFFSET.fullmatch(name):
        shift = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-shift if offset[1] == "-" else shift)
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(
            f"unknown time zone {name!r}; use a name such as Europe/Paris, or an offset such as +02:00"
        ) from error


def fixed_zone(offset: float) -> tzinfo:
    """The zone that is always this many seconds ahead of UTC."""
    return timezone(timedelta(seconds=offset)) if offset else UTC


def offset_at(zone: tzinfo, time: float) -> int:
    """By how many seconds the zone is ahead of UTC at that time."""
    return int((datetime.fromtimestamp(time, zone).utcoffset() or timedelta()).total_seconds())


def written_offset(text: bytes) -> int | None:
    """The seconds in a stamp's `+02:00`; None for `Z` or `UTC`."""
    if not (offset := _OFFSET.search(text)):
        return None
    seconds = int(offset[2]) * HOUR + int(offset[3] or 0) * 60
    return -seconds if offset[1] == b"-" else seconds


def is_yearless(time: float) -> bool:
    return time < _YEARLESS_BELOW


def to_datetime(time: float | None) -> datetime | None:
    return None if time is None or is_yearless(time) else datetime.fromtimestamp(time, UTC)


def in_nearest_year(stamp: datetime, near: float) -> datetime:
    year = datetime.fromtimestamp(near, UTC).year
    choices = []
    for candidate in (year, year - 1, year + 1, year - year % 4):
        try:
            choices.append(stamp.replace(year=candidate))
        except ValueError:  # 29 February
            continue
    return min(choices, key=lambda choice: abs(choice.timestamp() - near), default=stamp)


class Clock:
    """Reads zoneless times in `zone`, and takes a missing year from `near`."""

    def __init__(self, zone: tzinfo, near: float | None = None) -> None:
        self._zone = zone
        self._near = near

    def read(self, parts: Mapping[str, bytes | None]) -> float | None:
        """The whole seconds in a reader's named groups; None for an impossible or ambiguous date, or an unset clock."""
        if epoch := parts.get("epoch"):
            return None if is_yearless(int(epoch)) else float(epoch)
        hour, minute, second = (int(parts.get(name) or 0) for name in ("hour", "minute", "second"))
        if half := parts.get("half"):
            hour = hour % 12 + (12 if half == b"PM" else 0)
        try:
            stamp = datetime(_PLACEHOLDER_YEAR, *_month_and_day(parts), hour, minute, second).replace(
                tzinfo=fixed_zone(written_offset(zone) or 0) if (zone := parts.get("zone")) else self._zone
            )
            if not (year := parts.get("year")):
                return (stamp if self._near is None else in_nearest_year(stamp, self._near)).timestamp()
            full_year = int(year) + (2000 if len(year) == 2 else 0)
            return stamp.replace(year=full_year).timestamp() if 1980 < full_year < 2200 else None
        except ValueError:
            return None


def _month_and_day(parts: Mapping[str, bytes | None]) -> tuple[int, int]:
    """The month is 0 if it is not known, as in 07/06/2026 where either number may be the day."""
    if "one" not in parts:
        return month_number(parts["month"] or b"0") or 0, int(parts.get("day") or 0)
    low, high = sorted(int(parts[name] or 0) for name in ("one", "other"))
    return low if low == high or high > 12 else 0, high


# Every offset from UTC that is in use, the nearest first.
OFFSETS = tuple(
    sorted(
        (
            int(hours * HOUR)
            for hours in (*range(-12, 15), -9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 9.5, 10.5, 12.75)
        ),
        key=abs,
    )
)

_ENGLISH = {name: number for number, name in enumerate(b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(), 1)}
# Babel takes seconds to load all of its languages.
_LANGUAGES = (
    "en de de_AT fr es pt it nl sv da nb fi is pl cs sk sl hr hu ro ca et lv lt ru uk be bg sr el tr he ar fa hi th id "
    "ms ja zh ko"
)
_SHORTEST_ABBREVIATION = 3


def month_number(name: bytes) -> int | None:
    """None for a word that is no month's name, or is that of different months in different languages."""
    return int(name) if name.isdigit() else _ENGLISH.get(name) or _in_any_language(name)


@lru_cache(maxsize=256)
def _in_any_language(name: bytes) -> int | None:
    try:
        word = _plain(name.decode())
    except UnicodeDecodeError:
        word = _plain(name.decode("latin-1"))
    names = _names()
    months = names.get(word, set())
    # The C library shortens some names further than CLDR does.
    if not months and len(word) >= _SHORTEST_ABBREVIATION:
        months = {month for known, numbers in names.items() if known.startswith(word) for month in numbers}
    return min(months) if len(months) == 1 else None


@cache
def _names() -> dict[str, set[int]]:
    from babel import Locale

    names: defaultdict[str, set[int]] = defaultdict(set)
    for language in _LANGUAGES.split():
        months = Locale.parse(language).months
        for context in ("format", "stand-alone"):
            for width in ("abbreviated", "wide"):
                for number, name in months[context][width].items():
                    names[_plain(name)].add(number)
    return dict(names)


def _plain(name: str) -> str:
    return name.casefold().rstrip(".").lstrip("0")
