"""Parses lengths of time as people write them: 90s, 15m, 24h, 7d, 1h30m."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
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

HOUR, DAY = 3600, 86400
