"""Reads a date as a person, a spreadsheet or strftime wrote it. One that could be two dates is refused."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from typing import Literal, NamedTuple

from dateutil import parser

DateOrder = Literal["dmy", "mdy"]

_YEAR_LAST = re.compile(r"(?<![\d:./-])([0-9]{1,2})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{4}|[0-9]{2})(?!\d)")
# dateutil follows POSIX, in which UTC+2 is two hours behind UTC.
_UTC_BEFORE_AN_OFFSET = re.compile(r"(?:UTC|GMT)(?=[+-])")
# dateutil fills in what a text leaves out. Whatever differs between these two was left out.
_FILLERS = (datetime(2000, 1, 1, 0, 0), datetime(2004, 3, 2, 1, 1))
_LONGEST = 100


class AmbiguousDate(ValueError):
    """Its day or its month may come first."""


class IncompleteDate(ValueError):
    """It lacks a year, a month or a day."""


class ParsedDate(NamedTuple):
    # Without a zone, unless the text gives an offset or UTC.
    time: datetime
    has_time_of_day: bool


class _ThisCentury(parser.parserinfo):
    """dateutil's own choice of century depends on today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year + 2000 if year < 100 and not century_specified else year


_PARSER = parser.parser(_ThisCentury())


def find_date_order(texts: Iterable[str]) -> DateOrder | None:
    """In one file, a date with a day above 12 settles the order for all. Dots always follow the day."""
    dates = [match for text in texts if (match := _YEAR_LAST.search(text))]
    day_first = any(int(each[1]) > 12 or each[2] == "." for each in dates)
    month_first = any(int(each[3]) > 12 for each in dates)
    return None if day_first == month_first else "dmy" if day_first else "mdy"


def may_start_with_year(text: str) -> bool:
    """As 26-03-04 does if it is of 2026, and not of 2004."""
    match = _YEAR_LAST.search(text)
    return bool(match and match[2] != "." and len(match[4]) == 2 and int(match[1]) >= 20 and int(match[4]) <= 31)


def parse_date(text: str, order: DateOrder | None) -> ParsedDate:
    """Raises AmbiguousDate, IncompleteDate, or another ValueError."""
    numbers = _YEAR_LAST.search(text)
    if numbers and order is None and int(numbers[1]) != int(numbers[3]):
        raise AmbiguousDate(f"{numbers[0]} may have its day or its month first")
    if len(text) > _LONGEST:
        raise ValueError("too long for a date")
    text, day_first = _UTC_BEFORE_AN_OFFSET.sub("", text), bool(numbers) and order == "dmy"
    try:
        one, other = (_PARSER.parse(text, each, tzinfos=_zone, dayfirst=day_first) for each in _FILLERS)
    except ArithmeticError as error:
        raise ValueError("a number is too large for a date") from error
    if one.date() != other.date():
        raise IncompleteDate("it has no full date")
    # dateutil silently takes the other order if the one that it was given makes no date.
    if numbers and one.day != int(numbers[1 if day_first else 3]):
        raise ValueError(f"{numbers[0]} is no date in the order {order}")
    return ParsedDate(one.replace(microsecond=0), one.hour == other.hour)


def _zone(name: str | None, offset: int | None) -> timezone | None:
    """Left to itself, dateutil reads a zone's name by this host's zone, or drops it."""
    if name and offset is None:
        raise ValueError(f"{name} may be any of several zones")
    return None if offset is None else timezone(timedelta(seconds=offset))
