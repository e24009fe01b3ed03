"""Converts times to and from Loki's nanoseconds. These are integers, since a float cannot hold them exactly."""

from datetime import UTC, datetime, timedelta

SECOND = 10**9
HOUR = 3600 * SECOND

_EPOCH = datetime.fromtimestamp(0, UTC)


def nanoseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000


def to_datetime(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time // 1000)


def rfc3339(time: int, zone: str = "Z") -> str:
    return to_datetime(time).isoformat(timespec="microseconds").removesuffix("+00:00") + zone
