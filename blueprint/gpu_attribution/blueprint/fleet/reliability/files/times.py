"""Reads a file's times, as people and spreadsheets write them. A date that could be two dates is refused."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo

from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.core.periods import FIRST_YEAR, LAST_YEAR
from gpu_attribution.blueprint.core.written_dates import AmbiguousDate, DateOrder, find_date_order, parse_date
from gpu_attribution.engine import InputError
from gpu_attribution.engine.text.wording import shorten

_NUMBER = re.compile(r"[0-9]{1,16}(?:[.,][0-9]+)?")
_GROUPED = re.compile(r"[0-9]{1,3}(?:[,.' ][0-9]{3}){3}")
# Smaller numbers are days into a trace, and larger ones seconds, then milliseconds, since the epoch.
_SPREADSHEET_DAYS = range(10_000, 110_000)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
_MILLISECONDS_FROM = 10**11


class Times:
    def __init__(self, texts: Iterable[str], zone: tzinfo, order: DateOrder | None, day_zero: int | None) -> None:
        self._zone, self._day_zero = zone, day_zero
        self._order = order or find_date_order(texts)
        self.counted_in_days = False

    def read(self, text: str) -> int:
        shown = repr(shorten(text, 40))
        digits = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text
        try:
            moment = self._number(digits) if _NUMBER.fullmatch(digits) else self._written(text)
            if not FIRST_YEAR <= moment.year <= LAST_YEAR:
                raise ValueError(moment.year)
        except (ValueError, OverflowError, OSError) as error:
            raise InputError(f"{shown} is not a time such as 2026-03-01 14:30") from error
        return round(moment.replace(tzinfo=moment.tzinfo or self._zone).timestamp())

    def _number(self, text: str) -> datetime:
        number = float(text.replace(",", "."))
        if number < _SPREADSHEET_DAYS.start:
            if self._day_zero is None:
                raise InputError(f"{text} counts days from the start of a trace; give that date with --start")
            self.counted_in_days = True
            return datetime.fromtimestamp(self._day_zero + number * DAY, UTC)
        if number < _SPREADSHEET_DAYS.stop:
            return (_SPREADSHEET_EPOCH + timedelta(days=number)).replace(tzinfo=self._zone)
        if len(text) == len("20260301"):
            return datetime.fromisoformat(text)
        return datetime.fromtimestamp(number / 1000 if number >= _MILLISECONDS_FROM else number, UTC)

    def _written(self, text: str) -> datetime:
        with suppress(ValueError):  # most files, and many times faster
            return datetime.fromisoformat(text).replace(microsecond=0)
        try:
            return parse_date(text, self._order).time
        except AmbiguousDate as error:
            raise InputError(f"{error}; say which with --dates dmy or mdy") from error
