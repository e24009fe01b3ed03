"""Parses a date as a person, a spreadsheet or strftime wrote it. Text that could be two dates is refused."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from dateutil.parser import parser

DateOrder = Literal["dmy", "mdy"]

_ISO = re.compile(r"2\d{3}-\d\d-\d\d(?P<time>[T ]\d\d:\d\d(?::\d\d)?(?:Z|[+-]\d\d:\d\d)?)?", re.ASCII)
_YEAR_LAST = re.compile(r"(?<![\d:./-])([0-9]{1,2})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{4}|[0-9]{2})(?!\d)")
# dateutil follows POSIX, in which UTC+2 is two hours behind UTC.
_UTC_BEFORE_AN_OFFSET = re.compile(r"(?:UTC|GMT)(?=[+-])")
# dateutil fills missing parts from a default. Parsing with two defaults shows which parts were missing.
_DEFAULTS = (datetime(2000, 1, 1, 0, 0), datetime(2004, 3, 2, 1, 1))
_MAX_CHARACTERS = 100


class AmbiguousDate(ValueError):
    """The text may have its day or its month first."""


class IncompleteDate(ValueError):
    """The text lacks a year, a month or a day."""


class ParsedDate(NamedTuple):
    # It has a zone only if the text gives an offset or UTC.
    time: datetime
    has_time_of_day: bool


def find_date_order(texts: Iterable[str]) -> DateOrder | None:
    """The order of day and month in one file's dates. A day above 12 settles it, and dots mean day first."""
    dates = list(filter(None, map(_YEAR_LAST.search, texts)))
    day_first = any(int(date[1]) > 12 or date[2] == "." for date in dates)
    month_first = any(int(date[3]) > 12 for date in dates)
    if day_first == month_first:
        return None
    return "dmy" if day_first else "mdy"


def refuse_short_year_first(text: str) -> None:
    """Raises AmbiguousDate for a text like 26-03-04, which may be in 2026 or in 2004."""
    match = _YEAR_LAST.search(text)
    if match and match[2] != "." and len(match[4]) == 2 and int(match[1]) >= 20 and int(match[4]) <= 31:
        raise AmbiguousDate(f"{match[0]} may have its year or its day first")


def parse_date(text: str, order: DateOrder | None) -> ParsedDate:
    """Raises AmbiguousDate, IncompleteDate, or another ValueError."""
    if iso := _ISO.fullmatch(text):
        return ParsedDate(datetime.fromisoformat(text), bool(iso["time"]))
    numbers = _YEAR_LAST.search(text)
    if numbers and order is None and int(numbers[1]) != int(numbers[3]):
        raise AmbiguousDate(f"{numbers[0]} may have its day or its month first")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError("too long for a date")
    text = _UTC_BEFORE_AN_OFFSET.sub("", text)
    day_first = bool(numbers) and order == "dmy"
    try:
        one, other = (_parser().parse(text, default, tzinfos=_fixed_zone, dayfirst=day_first) for default in _DEFAULTS)
    except ArithmeticError as error:
        raise ValueError("a number is too large for a date") from error
    if one.date() != other.date():
        raise IncompleteDate("it has no full date")
    # dateutil silently takes the other order if the one that it was given makes no date.
    if numbers and one.day != int(numbers[1 if day_first else 3]):
        raise ValueError(f"{numbers[0]} is no date in the order {order}")
    return ParsedDate(one.replace(microsecond=0), one.hour == other.hour)


@cache
def _parser() -> "parser":
    from dateutil.parser import parser, parserinfo  # slow to import, and ISO dates do not need it

    class ThisCentury(parserinfo):
        """dateutil's own choice of century depends on today's date."""

        def convertyear(self, year: int, century_specified: bool = False) -> int:
            return year + 2000 if year < 100 and not century_specified else year

    return parser(ThisCentury())


def _fixed_zone(name: str | None, offset: int | None) -> timezone | None:
    """Refuses a zone's name, which dateutil would otherwise interpret by this host's zone, or drop."""
    if name and offset is None:
        raise ValueError(f"{name} may be any of several zones")
    return None if offset is None else timezone(timedelta(seconds=offset))
