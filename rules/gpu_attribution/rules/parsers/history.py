"""The format of `history.json`, which gives a diagnosis the earlier errors of the job's GPUs and nodes.

It holds raw events rather than verdicts, and names no user.
"""

import json
import re
from dataclasses import dataclass
from types import GenericAlias
from typing import Any, TypeVar, get_args

from gpu_attribution.engine.model.artifacts import ArtifactReader
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.wording import printable, shorten

_START = re.compile(rb'\s*\{\s*"attribution_history"\s*:')
_MAX_NUMBER = 2**33

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class EarlierError:
    name: str
    time: int
    count: int = 1
    unit: str | None = None
    # The job's own user is 0, and others are numbered from 1. None if the error is no evidence against the GPU.
    user: int | None = None


@dataclass(frozen=True, kw_only=True)
class XidBaseRate:
    """How common an Xid was on the cluster's other GPUs."""

    name: str
    # The pairs of a user and another GPU that had the Xid, and how many this GPU's share of the work would predict.
    elsewhere: int = 0
    expected: float = 0
    # Whether the job's own user raises this Xid on many GPUs.
    own_user_roams: bool = False


@dataclass(frozen=True, kw_only=True)
class GpuRecord:
    node: str
    pci_address: str | None = None
    uuid: str | None = None
    events: tuple[EarlierError, ...] = ()
    background: tuple[XidBaseRate, ...] = ()


@dataclass(frozen=True, kw_only=True)
class NodeFailures:
    """A node on which more jobs failed without a known cause than its share of the work explains."""

    node: str
    failures: int
    users: int
    expected: float


@dataclass(frozen=True, kw_only=True)
class HardwareHistory:
    attribution_history: int = 1
    days: int
    gpus: tuple[GpuRecord, ...] = ()
    nodes: tuple[NodeFailures, ...] = ()

    def as_text(self) -> str:
        return to_json(self) + "\n"


def _read(data: bytes, source: Source, shared: dict[Any, Any]) -> HardwareHistory:
    try:
        document = json.loads(data)
        if document["attribution_history"] != 1:
            raise ValueError("it is from a later release")
        return _build(HardwareHistory, document)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a usable history: {error}") from error


def _build(kind: type[T], values: dict[str, Any]) -> T:
    """Builds a dataclass from checked JSON values. Importing pydantic would double the time of a small diagnosis."""
    fields: dict[str, object] = {}
    for name, wanted in kind.__annotations__.items():
        if name not in values:
            continue
        value = values[name]
        if isinstance(wanted, GenericAlias):  # a tuple of further records
            fields[name] = tuple(_build(get_args(wanted)[0], each) for each in value)
            continue
        if not isinstance(value, int | float if wanted is float else wanted):
            raise TypeError(f"{name} is not of the right type")
        if isinstance(value, int | float) and not 0 <= value < _MAX_NUMBER:
            raise ValueError(f"{name} is out of range")
        fields[name] = shorten(printable(value), 300) if isinstance(value, str) else value
    return kind(**fields)


READER = ArtifactReader(name="history", recognises=lambda head: bool(_START.match(head)), read=_read, max_bytes=2**22)
