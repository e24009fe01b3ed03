"""The format of the record of when a running job last wrote to its logs. It dates a stall if the lines are undated."""

import json
from typing import Any, NamedTuple

from gpu_attribution.engine.model.artifacts import ArtifactReader
from gpu_attribution.engine.model.events import Source

_KEY = "last_write_to_a_log"
_YEAR_2200 = 7.25e9


class LastWrite(NamedTuple):
    time: float


def as_text(time: float) -> str:
    return json.dumps({_KEY: int(time)}) + "\n"


def _read(data: bytes, source: Source, shared: dict[Any, Any]) -> LastWrite:
    time = json.loads(data)[_KEY]
    if not isinstance(time, int) or not 0 < time < _YEAR_2200:
        raise ValueError(f"{_KEY} should be seconds since the epoch")
    return LastWrite(time)


LAST_WRITE_READER = ArtifactReader(
    name="last_writes", recognises=lambda head: head.startswith(f'{{"{_KEY}"'.encode()), read=_read, max_bytes=200
)
