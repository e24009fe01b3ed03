"""Limits on how many files one diagnosis reads, and on how much they may unpack to.

A log of repeated errors compresses as well as a decompression bomb, so a high ratio alone does not refuse a file.
Bytes beyond the usual ratio are drawn from one budget, which all files share.
"""

from collections.abc import Callable

from gpu_attribution.engine.errors import InputError

MAX_FILES = 500_000
USUAL_RATIO = 250
SPARE_BYTES = 4 * 2**30
# Scanning costs time for each line as well as for each byte, so a line counts as at least this many bytes.
_MIN_BYTES_PER_LINE = 64
# A line of JSON costs more, because each one is parsed.
_MIN_BYTES_PER_JSON_LINE = 512
_BEFORE_JSON = b" \t\r\n\x1e[\0\xef\xbb\xbf\xfe\xff"

Read = Callable[[int], bytes]


class LimitExceeded(OSError):
    """Reading stopped at a limit. The file need not be damaged."""


class ReadBudget:
    """What all the files of one diagnosis share."""

    def __init__(self) -> None:
        self.spare_bytes = SPARE_BYTES
        self._files = 0

    def count_file(self) -> None:
        self._files += 1
        if self._files > MAX_FILES:
            raise InputError(f"there are more than the limit of {MAX_FILES:,} files; name only those of the job")


class UnpackMeter:
    """Compares one file's size on disk with what it unpacks to, over all its layers and members."""

    def __init__(self, budget: ReadBudget) -> None:
        self.budget = budget
        # How many more bytes may be unpacked before the shared budget is used.
        self._credit = 0
        self._is_json = False

    def start_file(self, head: bytes) -> None:
        """Notes whether the content that is unpacked next is JSON."""
        self._is_json = head.lstrip(_BEFORE_JSON).startswith(b"{")

    def add_credit(self, stored_bytes: int) -> None:
        self._credit += USUAL_RATIO * stored_bytes

    def stored(self, read: Read) -> Read:
        """Wraps the reading of bytes as they are stored, which earns credit."""

        def counted_read(size: int) -> bytes:
            data = read(size)
            self.add_credit(len(data))
            return data

        return counted_read

    def unpacked(self, read: Read) -> Read:
        """Wraps the reading of unpacked bytes, which spends credit."""

        def counted_read(size: int) -> bytes:
            data = read(size)
            json_lines = data.count(b"\n") if self._is_json else 0
            self._credit -= max(len(data), _MIN_BYTES_PER_JSON_LINE * json_lines)
            if self._credit < 0:
                self._draw_from_budget(data)
            return data

        return counted_read

    def _draw_from_budget(self, data: bytes) -> None:
        lines = sum(data.count(end) for end in b"\n\r" if end in data)
        weight = 1.0 if self._is_json else max(1.0, _MIN_BYTES_PER_LINE * lines / len(data))
        self.budget.spare_bytes += int(self._credit * weight)
        self._credit = 0
        if self.budget.spare_bytes < 0:
            raise LimitExceeded(
                f"it unpacks past the limit of {USUAL_RATIO} times its size and {SPARE_BYTES / 2**30:g} GiB more; "
                "unpack it yourself to have all of it read"
            )
