"""Turns the timestamps that logs print into seconds since the epoch, without asking the host's clock."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from gpu_attribution.engine.errors import InputError

_MONTHS = {name: number for number, name in enumerate(b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(), 1)}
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


def is_yearless(time: float) -> bool:
    return time < _YEARLESS_BELOW


def to_datetime(time: float | None) -> datetime | None:
    return None if time is None or is_yearless(time) else datetime.fromtimestamp(time, UTC)


class Clock:
    """Reads zoneless times in `zone`, and takes a missing year from `near`."""

    def __init__(self, zone: tzinfo, near: float | None = None) -> None:
        self._zone = zone
        self._near = near

    def read(self, parts: Mapping[str, bytes | None]) -> float | None:
        """The whole seconds in a reader's named groups; None for an impossible date or an unset clock."""
        if epoch := parts.get("epoch"):
            return None if is_yearless(int(epoch)) else float(epoch)
        month = parts["month"] or b"0"
        try:
            stamp = datetime(
                _PLACEHOLDER_YEAR,
                int(month) if month.isdigit() else _MONTHS.get(month, 0),
                *(int(parts.get(name) or 0) for name in ("day", "hour", "minute", "second")),  # type: ignore[arg-type]
            ).replace(tzinfo=self._zone_of(parts.get("zone")))
            if not (year := parts.get("year")):
                return self._in_nearest_year(stamp)
            full_year = int(year) + (2000 if len(year) == 2 else 0)
            return stamp.replace(year=full_year).timestamp() if 1980 < full_year < 2200 else None
        except ValueError:
            return None

    def with_year(self, time: float) -> float:
        """Move a time that was read without a year to the year that puts it nearest."""
        return self._in_nearest_year(datetime.fromtimestamp(time, self._zone)) if is_yearless(time) else time

    def _in_nearest_year(self, stamp: datetime) -> float:
        near = self._near
        if near is None:
            return stamp.timestamp()
        year = datetime.fromtimestamp(near, UTC).year
        choices = []
        for candidate in (year, year - 1, year + 1, year - year % 4):
            try:
                choices.append(stamp.replace(year=candidate).timestamp())
            except ValueError:  # 29 February
                continue
        return min(choices, key=lambda time: abs(time - near), default=stamp.timestamp())

    def _zone_of(self, text: bytes | None) -> tzinfo:
        if not text:
            return self._zone
        if offset := _OFFSET.search(text):
            shift = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
            return timezone(-shift if offset[1] == b"-" else shift)
        return UTC
