"""What extraction finds: events, each standing for every repeat of one line by one speaker."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple

from gpu_attribution.engine.model.definitions import LogClass, Signature
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.masking import mask

# The format of a source that holds series. Its `lines_read` counts samples.
METRICS = "metrics"

_NUMBER = re.compile(r"[0-9]{1,15}(?:\.[0-9]+)?")


class Stamp(NamedTuple):
    """A line's time as it was first read, and what the line itself says of its zone and year."""

    line: int
    time: float
    has_zone: bool
    has_year: bool
    # Seconds ahead of UTC, where it is written as a number. `Z` says nothing about the writer's own zone.
    offset: int | None = None
    host: str | None = None


class Stretch(NamedTuple):
    """Lines of one log over which time runs on, without a jump or a change of offset."""

    first: Stamp
    # Its `line` is not counted.
    last: Stamp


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
    # Whether a collector read it from a node's log file, so that nothing earlier was left out by a query.
    is_node_file: bool = False
    first_line: int | None = 1
    uncertain: bool = False
    shared: bool = False
    node: str | None = None
    # What the collector said of the node, which outranks a guess from the path.
    stated_node: str | None = None
    stated_rank: int | None = None
    # The hosts that the start of a node log, or the labels of series, name.
    hosts: frozenset[str] = frozenset()
    # The job's nodes that have a line anywhere in a log of several hosts.
    nodes_seen: frozenset[str] = frozenset()
    # Those of them whose series have no sample during the attempt.
    silent_hosts: frozenset[str] = frozenset()
    bytes_read: int = 0
    lines_read: int = 0
    first_time: float | None = None
    last_time: float | None = None
    # The zone in which its zoneless times are read, and whether a setting or a collector stated that.
    zone: tzinfo = UTC
    zone_stated: bool = False
    stretches: Sequence[Stretch] = ()
    # Whether a sampled line of a system log begins with a date that could not be read.
    has_unread_dates: bool = False
    # For each host (None where lines name none), the last sampled line that has an uptime.
    last_uptimes: dict[str | None, "Occurrence"] = field(default_factory=dict)
    # In a log without dates: the last line in which the kernel gives both its uptime and the epoch.
    stated_epoch: "Occurrence | None" = None
    error: str | None = None
    # A bounded series of its progress lines, from the first to the last.
    samples: Sequence["Sample"] = ()
    # Every rank's line of a few steps.
    rank_samples: Sequence["Sample"] = ()
    notes: Sequence["Note"] = ()
    # The signatures of notes that it has more lines of than were read.
    notes_cut: frozenset[str] = frozenset()
    # The signatures of node faults whose text a traceback shows in a `raise` statement.
    raised_literals: frozenset[str] = frozenset()

    @property
    def sort_key(self) -> tuple[str, int, str]:
        """Orders sources, whatever the order in which they were read."""
        return self.log, self.part, self.name

    @property
    def stamps(self) -> list[Stamp]:
        return [stamp for stretch in self.stretches for stamp in stretch]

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
    # For a node's fault that a job printed amid its other output: the line at which that output resumes.
    next_output: int | None = None
    # Its signature's, kept here because rules ask them of every event.
    name: str = field(init=False)
    cause: str | None = field(init=False)
    tags: tuple[str, ...] = field(init=False)
    # Whether the job's own processes or its scheduler printed this, and not a node's system.
    from_job: bool = field(init=False)

    def __post_init__(self) -> None:
        signature = self.signature
        self.name, self.cause, self.tags = signature.id, signature.cause, signature.tags
        for tag, name in signature.tag_fields:
            if name not in self.fields:
                self.tags = tuple(each for each in self.tags if each != tag)
        self.from_job = self.source.log_class == "job" and signature.log == "job"

    @property
    def occurrences(self) -> tuple[Occurrence, ...]:
        return (self.first, *self.resumed, self.last)

    @property
    def summary(self) -> str:
        return mask(" ".join(self.signature.summary.format_map(_Blank(self.fields)).split()).rstrip(":,"))

    @property
    def from_metrics(self) -> bool:
        """Whether a series shows this, between two samples, and not a line of a log."""
        return self.source.format == METRICS

    def number(self, name: str) -> int | None:
        """A captured field as an integer, if it is one."""
        text = self.fields.get(name)
        return int(text) if text and (text.isdecimal() or text.removeprefix("-").isdecimal()) else None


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


class Sample(NamedTuple):
    """A progress line that was kept, and who its prefix says printed it."""

    at: Occurrence
    step: str
    # The id of the signature that it matched.
    kind: str
    node: str | None = None
    rank: int | None = None
    task: int | None = None


class Note(NamedTuple):
    """The last line in which one node said one thing about the job's set-up."""

    name: str
    at: Occurrence
    fields: Mapping[str, str]
    node: str | None
    rank: int | None
    task: int | None


def parse_step(step: str) -> tuple[float, ...]:
    """The numbers in a step such as "2/40", which is step 40 of epoch 2."""
    return tuple(map(float, _NUMBER.findall(step)))


class _Blank(dict[str, str]):
    def __missing__(self, key: str) -> str:
        return ""
