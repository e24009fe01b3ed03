"""Evidence that is read whole, and not line by line: a dump, a topology, a node's history."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from gpu_attribution.engine.model.events import Occurrence, Source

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


class PrintoutLine(NamedTuple):
    number: int
    # Without the label that srun, pdsh or a log shipper put before it.
    text: str


@dataclass(frozen=True, kw_only=True)
class PrintoutReader:
    """Patterns are matched at the start of a line, after its label and indentation."""

    # The `collector` of its entry in coverage.
    name: str
    # Hyperscan expressions, each within a few words, one of which is in every line that `opens` matches.
    triggers: tuple[str, ...]
    # A line that begins a printout. Within one, it begins the next only if its group `unit` repeats.
    opens: str
    # The other lines of a printout, and those of them that `read` needs.
    holds: str
    keeps: str = ""
    # The line that says when it was printed.
    dated_by: str | None = None
    # None, if the lines turn out to say nothing.
    read: Callable[[Sequence[PrintoutLine]], object | None]
    # Signatures whose lines, inside such a printout, are no events: the printout says the same, and more.
    replaces: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Printout:
    """The content of an artifact."""

    log: Source
    # Its first line, with the time that the printout gives itself if it gives one.
    at: Occurrence
    last_line: int
    # What marks the lines of its speaker, and who that says it is.
    label: str
    host: str | None
    task: int | None
    rank: int | None
    # The lines just above, where a prompt or a heading may stand.
    above: tuple[str, ...]
    content: object
