"""Expands and folds Slurm hostlists such as `node-[01-03,07],login`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from gpu_attribution.engine.errors import InputError
from gpu_attribution.engine.text.wording import natural_order, shorten, to_ranges

MAX_NODES = 200_000
MAX_NAMES_PER_FILE = 1_000_000
MAX_NAME_LENGTH = 255

# A group is one name with its ranges. The limit of 256 parts bounds the memory that `re` uses.
_NEXT_GROUP = re.compile(r"(?:\A|[,\s]++)((?:[\w.-]++|\[[\d,-]++\]){1,256})", re.ASCII)
_RANGES = re.compile(r"\[([\d,-]+)\]")
_RANGE = re.compile(r"[0-9]{1,30}(?:-[0-9]{1,30})?")
_names_left: ContextVar[float] = ContextVar("names_left", default=math.inf)


class HostlistTooLarge(InputError):
    """A hostlist is valid, but names too many nodes."""


@contextmanager
def shared_name_limit() -> Iterator[None]:
    """Within this block, all expanded hostlists together may name MAX_NAMES_PER_FILE nodes."""
    token = _names_left.set(MAX_NAMES_PER_FILE)
    try:
        yield
    finally:
        _names_left.reset(token)


def expand(hostlist: str) -> tuple[str, ...]:
    """The nodes of a hostlist. They keep the order given, because tasks are numbered in that order."""
    shown = repr(shorten(hostlist, 80))
    groups = _split_groups(hostlist.strip())
    ranges = (part for each in _RANGES.findall(hostlist) for part in each.split(","))
    if not groups or any(group.startswith("-") for group in groups) or not all(map(_RANGE.fullmatch, ranges)):
        raise InputError(f"{shown} is not a node name or a hostlist such as node-[01-04]")
    if any(_longest_name_length(group) > MAX_NAME_LENGTH for group in groups):
        raise InputError(f"{shown} is not a node name: it is longer than the limit of {MAX_NAME_LENGTH} characters")
    if (size := sum(map(_count_names, groups))) > MAX_NODES:
        raise HostlistTooLarge(f"{shown} names more than {MAX_NODES:,} nodes")
    _names_left.set(_names_left.get() - size)
    if _names_left.get() < 0:
        raise HostlistTooLarge(f"its hostlists together name more than the limit of {MAX_NAMES_PER_FILE:,} nodes")
    if "[" not in hostlist:
        return tuple(dict.fromkeys(groups))

    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    try:
        return tuple(dict.fromkeys(node for group in groups for node in NodeSet(group, resolver=RESOLVER_NOGROUP)))
    except NodeSetException as error:
        raise InputError(f"{shown} is not a hostlist: {shorten(str(error), 120)}") from error


def fold(nodes: Sequence[str]) -> str:
    """The reverse of `expand`, in sorted order. Only a name's last number becomes a range, which is quick."""
    series: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    for node in nodes:
        stem = node.rstrip("0123456789")
        series[stem, len(node) - len(stem)].append(int(node[len(stem) :] or 0))
    groups = []
    for (stem, width), numbers in sorted(series.items(), key=lambda item: (natural_order(item[0][0]), item[0][1])):
        ranges = ["-".join(f"{each:0{width}}" for each in dict.fromkeys(pair)) for pair in to_ranges(numbers)]
        if not width:
            groups.append(stem)
        else:
            groups.append(stem + ranges[0] if len(numbers) == 1 else f"{stem}[{','.join(ranges)}]")
    return ",".join(groups)


def _split_groups(hostlist: str) -> list[str]:
    """Returns no groups if anything but commas and spaces separates them."""
    groups: list[str] = []
    position = 0
    while position < len(hostlist) and len(groups) <= MAX_NODES:
        if not (match := _NEXT_GROUP.match(hostlist, position)):
            return []
        groups.append(match[1])
        position = match.end()
    return groups


def _longest_name_length(group: str) -> int:
    return len(_RANGES.sub(lambda ranges: max(re.split("[,-]", ranges[1]), key=len) or "0", group))


def _count_names(group: str) -> int:
    def span(part: str) -> int:
        low, _, high = part.partition("-")
        return abs(int(high or low) - int(low)) + 1

    return math.prod(sum(map(span, ranges.split(","))) for ranges in _RANGES.findall(group))
