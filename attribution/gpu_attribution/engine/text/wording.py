"""Small pieces of the sentences that a diagnosis is made of."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from gpu_attribution.engine.text.masking import mask

# Controls but for tab and newline; what sets the direction of text or breaks a line; invisible tags; surrogates.
_STEERING = (
    r"\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u206f\ufff9-\ufffb"
    r"\U000e0000-\U000e007f\ud800-\udfff"
)
_UNPRINTABLE = re.compile(rf"[\n{_STEERING}]")
_UNSAFE = re.compile(rf"[{_STEERING}]")


def printable(text: str) -> str:
    """Text from a log or a file name, without its secrets and unable to steer a terminal."""
    return _UNPRINTABLE.sub("\ufffd", mask(text))


def terminal_safe(output: str) -> str:
    """Whole lines of output that cannot steer a terminal."""
    return _UNSAFE.sub("\ufffd", output)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 4].rstrip() + " ..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    seconds = abs(seconds)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size)}{unit}"
    return f"{round(seconds)}s"


def listed(items: Sequence[str], most: int = 3) -> str:
    rest = len(items) - most
    return ", ".join(items[:most]) + f" and {rest:,} more" if rest > 1 else ", ".join(items)


def to_ranges(numbers: Iterable[int]) -> tuple[tuple[int, int], ...]:
    ranges: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1] = (ranges[-1][0], number)
        else:
            ranges.append((number, number))
    return tuple(ranges)


def name_ranks(ranges: Sequence[tuple[int, int]]) -> str:
    noun = "rank" if len(ranges) == 1 and ranges[0][0] == ranges[0][1] else "ranks"
    return f"{noun} {listed([str(low) if low == high else f'{low}-{high}' for low, high in ranges], 5)}"


@lru_cache(maxsize=2**14)
def natural_order(name: str) -> tuple[tuple[int, str], ...]:
    """A sort key that puts node-9 before node-10."""
    return tuple((len(part) if index % 2 else 0, part) for index, part in enumerate(re.split(r"([0-9]+)", name)))
