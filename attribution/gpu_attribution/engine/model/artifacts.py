"""Evidence that is read whole, and not line by line: a dump, a topology, a node's history."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gpu_attribution.engine.model.events import Source

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Artifact(Generic[T_co]):
    source: Source
    content: T_co


@dataclass(frozen=True, kw_only=True)
class ArtifactReader:
    # The `collector` of its entry in coverage.
    name: str
    # Is given the first bytes of a file, as they were saved.
    recognises: Callable[[bytes], bool]
    # Is given the file, and a dict that lasts for one job, in which to share what its files repeat.
    # A ValueError says why the file cannot be used.
    read: Callable[[bytes, Source, dict[Any, Any]], object]
    most_bytes: int = 64 * 2**20
