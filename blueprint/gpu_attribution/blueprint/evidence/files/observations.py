"""Turns the chosen files into observations."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.evidence.files.survey import without_compression
from gpu_attribution.blueprint.evidence.files.walk import FoundFile
from gpu_attribution.engine.model.inputs import Observation

if TYPE_CHECKING:
    from gpu_attribution.blueprint.evidence.manifest import Header
import heapq

from gpu_attribution.blueprint.evidence.files.survey import FileSurvey
from gpu_attribution.blueprint.evidence.files.walk import PlainFile

_ROTATED = re.compile(
    r"(?P<log>.*(?:\.(?:log|out|err|txt)|syslog|messages))(?:\.(?P<age>\d{1,3})|[-.](?P<date>20\d\d-?\d\d-?\d\d[-\d]{0,12}))"
)
_NEWEST = 0


def to_observations(
    entries: Iterable[FoundFile], names: Collection[str], headers: Mapping[str, "Header"]
) -> Iterator[Observation]:
    for entry in entries:
        if entry.stream is not None and entry.name in names:
            header = headers.get(entry.name) or entry.header
            log, part = _rotation(without_compression(header.source if header else entry.name))
            depth = max(1, entry.depth)
            if not header:
                yield Observation(source=entry.name, stream=entry.stream, log=log, part=part, depth=depth)
                continue
            whole = header.with_stream(entry.stream)
            # A collector says which node it means, so its paths are not searched for the names of others.
            depth = 1 if whole.collector else depth
            yield replace(whole, kind="series" if whole.kind == "series" else "log", log=log, part=part, depth=depth)


def _rotation(name: str) -> tuple[str, int]:
    """The log that a file is a part of, and a number that rises from its oldest part to its newest."""
    if not (match := _ROTATED.fullmatch(name)):
        return name, _NEWEST
    if match["age"]:
        return match["log"], -1 - int(match["age"])
    return match["log"], int(match["date"].replace("-", "").ljust(20, "0")) - 10**20


# Each costs as much memory as the first.
MAX_PROCESSES = 8
# Costs are in the bytes of a large log that take as long to read.
_OF_A_FILE, _OF_A_BYTE_READ_WHOLE = 128 * 1024, 25
_WORTH_A_PROCESS = 48 * 2**20
# A larger log keeps the cores busy by itself.
_LARGEST_SHARED = 32 * 2**20


def split_among_processes(found: FileSurvey, names: Collection[str], processes: int) -> list[list[PlainFile]]:
    """The files for each process but the first, which also keeps whatever is packed, piped or a series."""
    whole, costs = set(found.artifacts), {}
    for name, file in found.plain.items():
        if name in names and not (name in found.headers and found.headers[name].kind == "series"):
            costs[file] = _OF_A_FILE + file.size * (_OF_A_BYTE_READ_WHOLE if name in whole else 1)
    kept = sum(costs.pop(file) for file in list(costs) if file.size > _LARGEST_SHARED)
    small = sum(costs.values())
    helpers = min(min(processes, MAX_PROCESSES) - 1, min(small, (small + kept) // 2) // _WORTH_A_PROCESS, len(costs))
    if helpers < 1:
        return []
    shares: list[list[PlainFile]] = [[] for _ in range(helpers + 1)]
    loads = sorted((0 if index else kept, index) for index in range(helpers + 1))
    for file in sorted(costs, key=costs.__getitem__, reverse=True):
        load, index = loads[0]
        heapq.heapreplace(loads, (load + costs[file], index))
        shares[index].append(file)
    return [sorted(share) for share in shares[1:] if share]
