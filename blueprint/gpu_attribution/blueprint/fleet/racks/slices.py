"""Estimates how many nodes jobs can use at each slice size, given that some nodes are always out of service."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.rules.parsers.topology.model import Topology

MAX_RACK_NODES = 576
MAX_RACKS = 1_000_000
# This is close to the 2.32% of the InfiniteHBD trace.
ASSUMED_UNAVAILABLE = 0.02

Basis = Literal["given", "measured", "assumed"]


@dataclass(frozen=True)
class Slice:
    size: int
    usable_nodes: float
    # The usable nodes as a share of all nodes.
    share: float


@dataclass(frozen=True, kw_only=True)
class SlicePlan:
    racks: int
    # The size of the largest rack, if racks differ.
    nodes_per_rack: int
    nodes: int
    unavailable: float
    unavailable_basis: Basis
    # The best size above half a rack. Only even sizes are considered, since few models split into an odd number.
    best_large_size: int
    slices: tuple[Slice, ...]


def rack_sizes(topology: Topology | None, racks: int | None, nodes_per_rack: int | None) -> Counter[int]:
    """Counts the racks of each size. An argument that is None is taken from the topology."""
    own = Counter(map(len, topology.domains.values())) if topology else Counter[int]()
    if not own and not (racks and nodes_per_rack):
        raise WrongCall("no NVLink domains are known; give the number of racks and the nodes per rack")
    if racks or nodes_per_rack:
        return Counter({nodes_per_rack or own.most_common(1)[0][0]: racks or own.total()})
    return own


def plan_slices(sizes: Mapping[int, int], unavailable: float, basis: Basis = "given") -> SlicePlan:
    """Assumes that nodes fail independently, and that the queue is always full."""
    if not 0 <= unavailable <= 1:
        raise WrongCall("unavailable: should be a share from 0 to 1, such as 0.02")
    largest = max(sizes)
    if largest > MAX_RACK_NODES:
        raise WrongCall(f"a domain of {largest:,} nodes is larger than the limit of {MAX_RACK_NODES}")
    # How many racks are expected to have each number of nodes in service.
    expected = [0.0] * (largest + 1)
    for size, racks in sizes.items():
        for up in range(size + 1):
            expected[up] += racks * math.comb(size, up) * (1 - unavailable) ** up * unavailable ** (size - up)
    nodes = sum(size * racks for size, racks in sizes.items())
    usable = {
        size: sum(racks * (up - up % size) for up, racks in enumerate(expected)) for size in range(1, largest + 1)
    }
    large = [size for size in usable if size > largest / 2 and not size % 2]
    return SlicePlan(
        racks=sum(sizes.values()),
        nodes_per_rack=largest,
        nodes=nodes,
        unavailable=unavailable,
        unavailable_basis=basis,
        best_large_size=max(large, key=usable.__getitem__, default=largest),
        slices=tuple(Slice(size, round(count, 1), round(count / nodes, 4)) for size, count in usable.items()),
    )
