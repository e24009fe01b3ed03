"""The history that comes with a job: earlier raw events of its GPUs and nodes, with no one's name in them."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from gpu_attribution.engine.model.artifacts import ArtifactReader
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.wording import printable, shorten

_START = re.compile(rb'\s*\{\s*"attribution_history"\s*:')
_LAST_SECOND = 2**33

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class EarlierError:
    name: str
    time: int
    count: int = 1
    unit: str | None = None
    # 0 is the job's own user, and others are numbered as they come. None if the event says nothing against the GPU.
    user: int | None = None


@dataclass(frozen=True, kw_only=True)
class XidBaseRate:
    """How common an Xid was on the cluster's other GPUs."""

    name: str
    # Pairs of a user and a GPU, and how many of those would fall on this GPU by its share of the work.
    elsewhere: int = 0
    expected: float = 0
    # Whether the job's own user raises it wherever they run.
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
    """Jobs that failed on a node with no node named, where those are more than its share of the work explains."""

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
        whole = json.loads(data)
        if whole["attribution_history"] != 1:
            raise ValueError("it is from a later release")
        gpus = tuple(
            _checked(
                GpuRecord,
                gpu,
                events=tuple(_checked(EarlierError, each) for each in gpu.get("events", ())),
                background=tuple(_checked(XidBaseRate, each) for each in gpu.get("background", ())),
            )
            for gpu in whole.get("gpus", ())
        )
        return _checked(
            HardwareHistory, whole, gpus=gpus, nodes=tuple(_checked(NodeFailures, e) for e in whole.get("nodes", ()))
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a usable history: {error}") from error


def _checked(kind: type[T], values: dict[str, Any], **parts: object) -> T:
    """Without pydantic, whose import would double the time of a small diagnosis."""
    plain: dict[str, object] = {}
    for name, wanted in kind.__annotations__.items():
        if name in parts or name not in values:
            continue
        value = values[name]
        if not isinstance(value, int | float if wanted is float else wanted):
            raise TypeError(f"{name} is not of the right type")
        if isinstance(value, int | float) and not (0 <= value < _LAST_SECOND and math.isfinite(value)):
            raise ValueError(f"{name} is out of range")
        plain[name] = shorten(printable(value), 300) if isinstance(value, str) else value
    return kind(**plain, **parts)


READER = ArtifactReader(name="history", recognises=lambda head: bool(_START.match(head)), read=_read, most_bytes=2**22)
