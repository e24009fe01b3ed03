"""Expands and folds Slurm hostlists such as `node-[01-03,07],login`."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from gpu_attribution.engine.errors import InputError
from gpu_attribution.engine.wording import natural_order, shorten, to_ranges

MOST_NODES = 200_000

_GROUP = r"(?:[\w.-]|\[[\d,-]+\])+"
_HOSTLIST = re.compile(rf"{_GROUP}(?:[,\s]+{_GROUP})*", re.ASCII)


def expand(hostlist: str) -> tuple[str, ...]:
    """In the order given, which is the order in which tasks are numbered."""
    shown = repr(shorten(hostlist, 80))
    groups = re.findall(_GROUP, hostlist, re.ASCII)
    if not _HOSTLIST.fullmatch(hostlist.strip()) or any(group.startswith("-") for group in groups):
        raise InputError(f"{shown} is not a node name or a hostlist such as node-[01-04]")
    if sum(map(_size, groups)) > MOST_NODES:
        raise InputError(f"{shown} names more than {MOST_NODES:,} nodes")
    if "[" not in hostlist:
        return tuple(dict.fromkeys(groups))

    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    try:
        return tuple(dict.fromkeys(node for group in groups for node in NodeSet(group, resolver=RESOLVER_NOGROUP)))
    except NodeSetException as error:
        raise InputError(f"{shown} is not a hostlist: {error}") from error


def fold(nodes: Sequence[str]) -> str:
    """The reverse of `expand`, in sorted order. Only a name's last number becomes a range, which is quick."""
    series: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    for node in nodes:
        stem = node.rstrip("0123456789")
        series[stem, len(node) - len(stem)].append(int(node[len(stem) :] or 0))
    groups = []
    for (stem, width), numbers in sorted(series.items(), key=lambda item: (natural_order(item[0][0]), item[0][1])):
        ranges = ["-".join(f"{each:0{width}}" for each in dict.fromkeys(pair)) for pair in to_ranges(numbers)]
        groups.append(stem if not width else stem + ranges[0] if len(numbers) == 1 else f"{stem}[{','.join(ranges)}]")
    return ",".join(groups)


def _size(group: str) -> float:
    def span(part: str) -> float:
        bounds = [float(bound) for bound in part.split("-") if bound]
        return abs(bounds[-1] - bounds[0]) + 1 if bounds else 0

    return math.prod(sum(map(span, ranges.split(","))) for ranges in re.findall(r"\[(.*?)\]", group))
