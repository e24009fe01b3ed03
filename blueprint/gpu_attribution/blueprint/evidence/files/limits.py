"""How many files one diagnosis reads, and how much they may unpack to.

A storm of repeated errors packs as well as a bomb does, so the ratio alone refuses nothing. What exceeds it is drawn
from one allowance, which all files share.
"""

from collections.abc import Callable

from gpu_attribution.engine.errors import InputError

MAX_FILES = 500_000
USUAL_RATIO = 250
SPARE_BYTES = 4 * 2**30
# Scanning costs by the line as well as by the byte.
_SHORTEST_LINE = 64
# A log in JSON is parsed line by line, however short its lines.
_SHORTEST_JSON_LINE = 512
_BEFORE_JSON = b" \t\r\n\x1e[\0\xef\xbb\xbf\xfe\xff"

Read = Callable[[int], bytes]


class LimitExceeded(OSError):
    """A limit, and not damage, ended the reading."""


class ReadBudget:
    def __init__(self) -> None:
        self.spare_bytes = SPARE_BYTES
        self._files = 0

    def count_file(self) -> None:
        self._files += 1
        if self._files > MAX_FILES:
            raise InputError(f"there are more than the limit of {MAX_FILES:,} files; name only those of the job")


class UnpackMeter:
    """Of one file as it is stored, and of everything packed in it, however deep."""

    def __init__(self, allowance: ReadBudget) -> None:
        self.allowance = allowance
        self._credit = 0
        self._in_json = False

    def begin(self, head: bytes) -> None:
        """A file that starts so is read next."""
        self._in_json = head.lstrip(_BEFORE_JSON).startswith(b"{")

    def earn(self, stored_bytes: int) -> None:
        self._credit += USUAL_RATIO * stored_bytes

    def stored(self, read: Read) -> Read:
        def earning(size: int) -> bytes:
            self.earn(len(data := read(size)))
            return data

        return earning

    def unpacking(self, read: Read) -> Read:
        def spending(size: int) -> bytes:
            data = read(size)
            self._credit -= max(len(data), _SHORTEST_JSON_LINE * data.count(b"\n") if self._in_json else 0)
            if self._credit < 0:
                self._draw(data)
            return data

        return spending

    def _draw(self, data: bytes) -> None:
        lines = sum(data.count(end) for end in b"\n\r" if end in data)
        weight = 1.0 if self._in_json else max(1.0, _SHORTEST_LINE * lines / len(data))
        self.allowance.spare_bytes += int(self._credit * weight)
        self._credit = 0
        if self.allowance.spare_bytes < 0:
            raise LimitExceeded(
                f"it unpacks past the limit of {USUAL_RATIO} times its size and {SPARE_BYTES / 2**30:g} GiB more; "
                "unpack it yourself to have all of it read"
            )
