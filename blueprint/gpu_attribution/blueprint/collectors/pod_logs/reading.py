"""Takes the end of one container's log, as the kubelet serves it with timestamps."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from gpu_attribution.blueprint.collectors.loki.lines import JobLineDater
from gpu_attribution.blueprint.collectors.loki.times import nanoseconds

# The kubelet answers so, with 200, for a container that has been removed.
_REMOVED = (b"unable to retrieve container logs for ", b"failed to try resolving symlinks in path ")


@dataclass(frozen=True)
class Tail:
    text: bytes
    lines: int
    # Whether bytes were dropped from its start.
    cut: bool
    first_time: datetime | None


def read_tail(chunks: Iterable[bytes], most_bytes: int, start: datetime, end: datetime) -> Tail | None:
    """The lines within a window, dated as Loki's are. None if the log has been removed."""
    body, cut = _last_bytes(chunks, most_bytes)
    if body.startswith(_REMOVED):
        return None
    entries = list(_entries(body.decode(errors="replace"), end))
    dated = JobLineDater()
    lines = [dated.render(nanoseconds(time), text) for time, text in entries if start <= time <= end]
    first_time = entries[-1][0] if entries else None
    return Tail("".join(reversed(lines)).encode(errors="replace"), len(entries), cut, first_time)


def _last_bytes(chunks: Iterable[bytes], most: int) -> tuple[bytes, bool]:
    """The API's own limitBytes would keep the beginning, and the failure is at the end."""
    held: deque[bytes] = deque()
    size = total = 0
    for chunk in chunks:
        held.append(chunk)
        size, total = size + len(chunk), total + len(chunk)
        while size - len(held[0]) >= most:
            size -= len(held.popleft())
    return b"".join(held)[-most:], total > most


def _entries(text: str, time: datetime) -> Iterator[tuple[datetime, str]]:
    """Newest first. A line whose stamp was cut off has the time of the one below it."""
    for line in reversed(text.removesuffix("\n").split("\n") if text else []):
        stamp, _, rest = line.partition(" ")
        try:
            stated = datetime.fromisoformat(stamp)
        except ValueError:
            stated = None
        time, line = (stated, rest) if stated and stated.tzinfo else (time, line)
        yield time, line
