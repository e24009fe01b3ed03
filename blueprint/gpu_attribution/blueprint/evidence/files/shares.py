"""Shares a job's many small files out among processes."""

import heapq
from collections.abc import Collection

from gpu_attribution.blueprint.evidence.files.survey import Survey
from gpu_attribution.blueprint.evidence.files.walk import PlainFile

# Each costs as much memory as the first.
MOST_PROCESSES = 8
# Costs are in the bytes of a large log that take as long to read.
_OF_A_FILE, _OF_A_BYTE_READ_WHOLE = 128 * 1024, 25
_WORTH_A_PROCESS = 48 * 2**20
# A larger log keeps the cores busy by itself.
_LARGEST_SHARED = 32 * 2**20


def share_out(found: Survey, names: Collection[str], processes: int) -> list[list[PlainFile]]:
    """The files for each process but the first, which also keeps whatever is packed, piped or a series."""
    whole, costs = set(found.artifacts), {}
    for name, file in found.plain.items():
        if name in names and not (name in found.headers and found.headers[name].kind == "series"):
            costs[file] = _OF_A_FILE + file.size * (_OF_A_BYTE_READ_WHOLE if name in whole else 1)
    kept = sum(costs.pop(file) for file in list(costs) if file.size > _LARGEST_SHARED)
    small = sum(costs.values())
    helpers = min(min(processes, MOST_PROCESSES) - 1, min(small, (small + kept) // 2) // _WORTH_A_PROCESS, len(costs))
    if helpers < 1:
        return []
    shares: list[list[PlainFile]] = [[] for _ in range(helpers + 1)]
    loads = sorted((0 if index else kept, index) for index in range(helpers + 1))
    for file in sorted(costs, key=costs.__getitem__, reverse=True):
        load, index = loads[0]
        heapq.heapreplace(loads, (load + costs[file], index))
        shares[index].append(file)
    return [sorted(share) for share in shares[1:] if share]
