"""Formats counts, durations, lists and untrusted text for the sentences of a diagnosis."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from gpu_attribution.engine.text.masking import mask

# Control characters other than tab and newline, marks that set direction or break a line, invisible tags, surrogates.
_CONTROLS = (
    r"\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u206f\ufff9-\ufffb"
    r"\U000e0000-\U000e007f\ud800-\udfff"
)
_UNPRINTABLE = re.compile(rf"[\n{_CONTROLS}]")
_UNSAFE = re.compile(rf"[{_CONTROLS}]")


def printable(text: str) -> str:
    """Makes text from a log or a file name safe to show: secrets are masked, and control characters replaced."""
    return _UNPRINTABLE.sub("\ufffd", mask(text))


def terminal_safe(output: str) -> str:
    """Replaces the control characters in a command's output, but keeps its newlines."""
    return _UNSAFE.sub("\ufffd", output)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 4].rstrip() + " ..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """Such as "90s", "45m" or "3h"."""
    seconds = abs(seconds)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size)}{unit}"
    return f"{round(seconds)}s"


def listed(items: Sequence[str], limit: int = 3) -> str:
    """Such as "a, b, c and 5 more"."""
    rest = len(items) - limit
    return ", ".join(items[:limit]) + f" and {rest:,} more" if rest > 1 else ", ".join(items)


def to_ranges(numbers: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """The runs of consecutive numbers, as inclusive (first, last) pairs."""
    ranges: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1] = (ranges[-1][0], number)
        else:
            ranges.append((number, number))
    return tuple(ranges)


def name_ranks(ranges: Sequence[tuple[int, int]]) -> str:
    """Such as "ranks 0-7, 12"."""
    noun = "rank" if len(ranges) == 1 and ranges[0][0] == ranges[0][1] else "ranks"
    return f"{noun} {listed([str(low) if low == high else f'{low}-{high}' for low, high in ranges], 5)}"


@lru_cache(maxsize=2**14)
def natural_order(name: str) -> tuple[tuple[int, str], ...]:
    """A sort key that puts node-9 before node-10."""
    return tuple((len(part) if index % 2 else 0, part) for index, part in enumerate(re.split(r"([0-9]+)", name)))
