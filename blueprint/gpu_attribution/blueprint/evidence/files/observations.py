"""Turns the chosen files into observations."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.evidence.files.survey import without_compression
from gpu_attribution.blueprint.evidence.files.walk import Entry
from gpu_attribution.engine.model.inputs import Observation

if TYPE_CHECKING:
    from gpu_attribution.blueprint.evidence.manifest import Header

_ROTATED = re.compile(
    r"(?P<log>.*(?:\.(?:log|out|err|txt)|syslog|messages))(?:\.(?P<age>\d{1,3})|[-.](?P<date>20\d\d-?\d\d-?\d\d[-\d]{0,12}))"
)
_NEWEST = 0


def observations(
    entries: Iterable[Entry], names: Collection[str], headers: Mapping[str, "Header"]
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
