"""What extraction finds: events, each standing for every repeat of one line by one speaker."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from gpu_attribution.engine.clock import to_datetime
from gpu_attribution.engine.masking import mask
from gpu_attribution.engine.ruleset import LogClass, Signature

# The format of a source that holds series. Its `lines_read` counts samples.
METRICS = "metrics"


@dataclass(eq=False, kw_only=True)
class Source:
    """One log, or one set of series, that was read."""

    name: str
    log: str
    part: int = 0
    depth: int = 1
    format: str = "job"
    log_class: LogClass = "job"
    collector: str | None = None
    first_line: int | None = 1
    uncertain: bool = False
    node: str | None = None
    # What the collector said of the node, which outranks a guess from the path.
    stated_node: str | None = None
    # The hosts that the start of a node log, or the labels of series, name.
    hosts: frozenset[str] = frozenset()
    # The job's nodes that have a line anywhere in a log of several hosts.
    heard: frozenset[str] = frozenset()
    # Those of them whose series have no sample during the attempt.
    silent_hosts: frozenset[str] = frozenset()
    bytes_read: int = 0
    lines_read: int = 0
    first_time: float | None = None
    last_time: float | None = None
    error: str | None = None

    def line_number(self, line: int) -> int | None:
        """Where a line of what was read stands in the whole log."""
        return line + self.first_line - 1 if line and self.first_line else None


class Occurrence(NamedTuple):
    """One line. Times are seconds since the epoch; an undated line lies between its dated neighbours."""

    line: int
    raw: bytes
    time: float | None = None
    earliest: float | None = None
    latest: float | None = None
    uptime: float | None = None

    @property
    def text(self) -> str:
        return self.raw.decode(errors="replace").strip()

    @property
    def estimate(self) -> float | None:
        """A failure is usually followed at once by other output, so the next dated line is the nearer."""
        return self.latest if self.latest is not None else self.earliest


@dataclass(eq=False, slots=True)
class Event:
    signature: Signature
    source: Source
    first: Occurrence
    last: Occurrence
    fields: Mapping[str, str] = field(default_factory=dict)
    count: int = 1
    # The latest occurrences that followed a pause or progress.
    resumed: tuple[Occurrence, ...] = ()
    node: str | None = None
    # The node was worked out from a path or from the usual placement of ranks, not read from a log.
    node_assumed: bool = False
    rank: int | None = None
    task: int | None = None
    pid: int | None = None
    device: str | None = None

    @property
    def name(self) -> str:
        return self.signature.id

    @property
    def cause(self) -> str | None:
        return self.signature.cause

    @property
    def tags(self) -> tuple[str, ...]:
        return self.signature.tags

    @property
    def occurrences(self) -> tuple[Occurrence, ...]:
        return (self.first, *self.resumed, self.last)

    @property
    def summary(self) -> str:
        return mask(" ".join(self.signature.summary.format_map(_Blank(self.fields)).split()).rstrip(":,"))

    @property
    def from_job(self) -> bool:
        """Whether the job's own processes or its scheduler printed this, and not a node's system."""
        return self.source.log_class == "job" and self.signature.log == "job"

    @property
    def from_metrics(self) -> bool:
        """Whether a series shows this, between two samples, and not a line of a log."""
        return self.source.format == METRICS

    def number(self, name: str) -> int | None:
        """A captured field as an integer, if it is one."""
        text = self.fields.get(name)
        return int(text) if text and text.removeprefix("-").isdecimal() else None


class Progress(NamedTuple):
    """A line that shows the job advancing."""

    source: Source
    at: Occurrence
    step: str

    @property
    def time(self) -> datetime | None:
        return to_datetime(self.at.time)

    @property
    def when(self) -> str:
        """The time or the place of the line, for a sentence."""
        if self.time:
            return f"{self.time:%H:%M:%S}"
        line = self.source.line_number(self.at.line)
        return f"{self.source.name}:{line}" if line else f"a later line of {self.source.name}"


class _Blank(dict[str, str]):
    def __missing__(self, key: str) -> str:
        return ""
