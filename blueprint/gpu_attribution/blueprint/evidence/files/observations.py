"""Turns the selected files into the engine's observations, and splits many small files among processes."""

import heapq
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from gpu_attribution.blueprint.evidence.files.survey import FileSurvey, without_compression
from gpu_attribution.blueprint.evidence.files.walk import FoundFile, PlainFile
from gpu_attribution.engine import Observation

# Each process costs as much memory as the first.
MAX_PROCESSES = 8
# A cost is the number of bytes of a large log that take as long to read.
MIN_COST_PER_PROCESS = 48 * 2**20
_COST_PER_FILE = 128 * 1024
_COST_PER_ARTIFACT_BYTE = 25
# A larger log keeps the cores busy by itself, with threads.
_MAX_SHARED_FILE_BYTES = 32 * 2**20

_ROTATED = re.compile(
    r"(?P<log>.*(?:\.(?:log|out|err|txt)|syslog|messages))"
    r"(?:\.(?P<age>\d{1,3})|[-.](?P<date>20\d\d-?\d\d-?\d\d[-\d]{0,12}))"
)


def to_observations(files: Iterable[FoundFile], names: Collection[str], survey: FileSurvey) -> Iterator[Observation]:
    """One observation for each file whose name is among `names`."""
    for file in files:
        if file.stream is None or file.name not in names:
            continue
        is_series = file.name in survey.series
        header = survey.headers.get(file.name) or (None if is_series else file.header)
        if header:
            observation, is_series = header.with_stream(file.stream), header.kind == "series"
        else:
            observation = Observation(source=file.name, stream=file.stream)
        log, part = _parse_rotation(observation.source)
        # A collector says which node it means, so its paths are not searched for the names of others.
        depth = 1 if observation.collector else max(1, file.depth)
        yield replace(observation, kind="series" if is_series else "log", log=log, part=part, depth=depth)


def _parse_rotation(name: str) -> tuple[str, int]:
    """The log that a file is a part of, and a number that rises from its oldest part to 0 for its newest."""
    name = without_compression(name)
    match = _ROTATED.fullmatch(name)
    if not match:
        return name, 0
    if match["age"]:
        return match["log"], -1 - int(match["age"])
    return match["log"], int(match["date"].replace("-", "").ljust(20, "0")) - 10**20


def split_among_processes(survey: FileSurvey, names: Collection[str], processes: int) -> list[list[PlainFile]]:
    """The files for each forked process. The first reads the rest, and all that is packed, piped or a series."""
    artifacts = set(survey.artifacts)
    costs: dict[PlainFile, int] = {}
    large_cost = 0
    for name, file in survey.plain.items():
        header = survey.headers.get(name)
        is_series = header.kind == "series" if header else name in survey.series
        if is_series or name not in names:
            continue
        cost = _COST_PER_FILE + file.size * (_COST_PER_ARTIFACT_BYTE if name in artifacts else 1)
        if file.size > _MAX_SHARED_FILE_BYTES:
            large_cost += cost
        else:
            costs[file] = cost
    small_cost = sum(costs.values())
    cost_to_share = min(small_cost, (small_cost + large_cost) // 2)
    forks = min(min(processes, MAX_PROCESSES) - 1, cost_to_share // MIN_COST_PER_PROCESS, len(costs))
    if forks < 1:
        return []
    # Each file, the costliest first, goes to the process with the least to do.
    shares: list[list[PlainFile]] = [[] for _ in range(forks + 1)]
    loads = sorted((0 if index else large_cost, index) for index in range(forks + 1))
    for file in sorted(costs, key=costs.__getitem__, reverse=True):
        load, index = loads[0]
        heapq.heapreplace(loads, (load + costs[file], index))
        shares[index].append(file)
    return [sorted(share) for share in shares[1:] if share]
