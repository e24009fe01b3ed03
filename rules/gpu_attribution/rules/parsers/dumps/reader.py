"""Knows a Flight Recorder dump by its content, pickle or JSON, and its rank by its name."""

import json
import re
from pathlib import PurePosixPath
from typing import Any

from gpu_attribution.engine.model.artifacts import ArtifactReader
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.rules.parsers.dumps.model import Dump

_PICKLE = re.compile(rb"\x80[\x02-\x05](?:\x95.{8})?}", re.DOTALL)
_JSON = re.compile(r'\s*\{\s*"(?:\w*version|entries|pg_config|pg_status|nccl_comm_state|rank|host_name)"\s*:')
_OWN_KEYS = re.compile(
    r"pg_config|pg_status|comm_lib_version|nccl_comm_state|collective_seq_id|profiling_name|entries.{1,40}frames",
    re.DOTALL,
)
_RANK_IN_PATH = re.compile(r"(?i)(?<!local)(?<!local[_-])(?<!node)(?<!node[_-])rank[_=-]?(\d{1,7})(?!\d)")
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,7})(?:\.[a-z][a-z0-9]*)*$")
# Each costs a hundred times its one byte in the file. A dump of 2,000 entries has some 20,000.
_MOST_CONTAINERS = 4_000_000
_MOST_JSON_VALUES = 6_000_000


def is_dump(head: bytes) -> bool:
    if _PICKLE.match(head):
        return bool(_OWN_KEYS.search(head.decode("latin-1")))
    return b"{" in head[:64] and bool(_JSON.match(text := decode(head)) and _OWN_KEYS.search(text))


def read_dump(data: bytes, source: Source, shared: dict[Any, Any]) -> Dump:
    from gpu_attribution.rules.parsers.dumps.entries import summarise
    from gpu_attribution.rules.parsers.dumps.plain_pickle import load_plain

    if len(data) > _MOST_CONTAINERS and data.count(b"}") + data.count(b"]") > _MOST_CONTAINERS:
        raise ValueError(f"refused: it holds more than the limit of {_MOST_CONTAINERS:,} lists and tables")
    if len(data) > _MOST_JSON_VALUES and not _PICKLE.match(data) and data.count(b",") > _MOST_JSON_VALUES:
        raise ValueError(f"refused: it holds more than the limit of {_MOST_JSON_VALUES:,} values")
    try:
        values = load_plain(data) if _PICKLE.match(data) else json.loads(decode(data))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"the dump is cut short or damaged: {error}") from error
    rank = source.stated_rank if source.stated_rank is not None else rank_in(source.name)
    if rank is None:
        raise ValueError("a dump does not say whose it is; end its name with the rank, as PyTorch does")
    try:
        return summarise(values, rank, shared)
    except (KeyError, TypeError, AttributeError, IndexError, OverflowError, ValueError) as error:
        raise ValueError(f"not the layout of a Flight Recorder dump: {type(error).__name__}: {error}") from error


def rank_in(name: str) -> int | None:
    path = PurePosixPath(name)
    found = _RANK_IN_PATH.findall(path.name) or _LAST_NUMBER.findall(path.name) or _RANK_IN_PATH.findall(name)
    return int(found[-1]) if found else None


FLIGHT_RECORDER = ArtifactReader(name="flight_recorder", recognises=is_dump, read=read_dump)
