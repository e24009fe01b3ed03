"""Turns the chosen files into observations."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from gpu_attribution.blueprint.files.survey import without_compression
from gpu_attribution.blueprint.files.walk import Walkable
from gpu_attribution.blueprint.manifest import Header
from gpu_attribution.engine.inputs import Observation

_ROTATED = re.compile(
    r"(?P<log>.*(?:\.(?:log|out|err|txt)|syslog|messages))(?:\.(?P<age>\d{1,3})|[-.](?P<date>20\d\d-?\d\d-?\d\d[-\d]{0,12}))"
)
_NEWEST = 0


def observations(
    paths: Walkable, names: Collection[str], headers: Mapping[str, Header], on_read: Callable[[int], None] | None
) -> Iterator[Observation]:
    for entry in paths.walk(on_read):
        if entry.stream is not None and entry.name in names:
            header = headers.get(entry.name) or entry.header
            whole = header.with_stream(entry.stream) if header else Observation(source=entry.name, stream=entry.stream)
            log, part = _rotation(without_compression(whole.source))
            # A collector says which node it means, so its paths are not searched for the names of others.
            depth = 1 if whole.collector else max(1, entry.depth)
            yield replace(whole, kind="series" if whole.kind == "series" else "log", log=log, part=part, depth=depth)


def _rotation(name: str) -> tuple[str, int]:
    """The log that a file is a part of, and a number that rises from its oldest part to its newest."""
    if not (match := _ROTATED.fullmatch(name)):
        return name, _NEWEST
    if match["age"]:
        return match["log"], -1 - int(match["age"])
    return match["log"], int(match["date"].replace("-", "").ljust(20, "0")) - 10**20
