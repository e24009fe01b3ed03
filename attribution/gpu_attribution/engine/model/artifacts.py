"""Evidence that is parsed as a whole: files such as a dump or a topology, and what a tool printed into a log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from gpu_attribution.engine.model.events import Occurrence, Source

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Artifact(Generic[T_co]):
    """What a reader made of one file or printout. `content` is None if it could not be used."""

    source: Source
    content: T_co


@dataclass(frozen=True, kw_only=True)
class ArtifactReader:
    """Recognises and parses one kind of file."""

    # The `collector` of its entry in coverage.
    name: str
    # It is called with the first bytes of a file.
    recognises: Callable[[bytes], bool]
    # It is called with the content, and with a dict that lasts for one job, in which it can keep values that the
    # job's files repeat. It raises ValueError if the file cannot be used.
    read: Callable[[bytes, Source, dict[Any, Any]], object]
    max_bytes: int = 64 * 2**20


class PrintoutLine(NamedTuple):
    number: int
    # Without the label that srun, pdsh or a log shipper put before it.
    text: str


@dataclass(frozen=True, kw_only=True)
class PrintoutReader:
    """Recognises and parses one tool's output. Its patterns match after a line's label and indentation."""

    # The `collector` of its entry in coverage.
    name: str
    # Short Hyperscan expressions. Every line that `opens` matches must contain one of them.
    triggers: tuple[str, ...]
    # A line that begins a printout. Within one, it begins the next only if its group `unit` repeats.
    opens: str
    # The other lines of a printout, and those of them that `read` needs.
    holds: str
    keeps: str = ""
    # The line that says when it was printed.
    dated_by: str | None = None
    # It returns None if the lines hold nothing of use.
    read: Callable[[Sequence[PrintoutLine]], object | None]
    # Inside such a printout, these signatures give no events, because the printout says the same in more detail.
    replaces: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Printout:
    """One tool's output within a log, as the content of an artifact."""

    log: Source
    # Its first line, with the time that the printout gives itself if it gives one.
    at: Occurrence
    last_line: int
    # The prefix of its lines, and the writer that the prefix names.
    label: str
    host: str | None
    task: int | None
    rank: int | None
    # The lines just above, where a prompt or a heading may be.
    above: tuple[str, ...]
    content: object
