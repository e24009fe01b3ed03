"""The job as rules see it: its events, the rulings on each so far, and what is known of their order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from gpu_attribution.engine.correlate.placement import Placement
from gpu_attribution.engine.correlate.progress_index import ProgressIndex, find_aborted_steps, shows_survival
from gpu_attribution.engine.correlate.rulings import Ruling, Standing
from gpu_attribution.engine.correlate.tolerances import (
    CLOCK_SKEW,
    REPORTING_DELAY,
    REPORTING_SLACK,
)
from gpu_attribution.engine.model.artifacts import Artifact
from gpu_attribution.engine.model.definitions import Cause, CauseKind, Component, Reach, Signature, Weight
from gpu_attribution.engine.model.events import Event, Occurrence, Progress, Source
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.engine.model.inputs import Scope

T = TypeVar("T")

_INITIAL_STANDING: Mapping[str, Standing] = {"cause": "candidate", "downstream": "downstream", "context": "unrelated"}


@dataclass(slots=True)
class Status:
    """The state of one event after the rulings so far."""

    standing: Standing
    weight: Weight
    ranks: tuple[int, ...]
    node: str | None
    blames_node: bool
    drain: bool
    # The position of the event in `Timeline.events`.
    index: int
    # The last ruling that set the standing.
    decided_by: Ruling | None = None
    rulings: list[Ruling] = field(default_factory=list)


class _Kind(NamedTuple):
    """The events of one signature in one kind of log, and the status that they all start with."""

    events: list[Event]
    standing: Standing
    blames_node: bool
    drain: bool


@dataclass(eq=False, repr=False)
class Timeline:
    """One attempt's events, facts, progress and artifacts, with the status that the rules have given each event."""

    scope: Scope
    causes: Mapping[str, Cause]
    sources: Sequence[Source]
    extracted: InitVar[Iterable[Event]]
    marks: InitVar[Iterable[Progress]]
    placement: Placement
    all_artifacts: Sequence[Artifact[object]] = ()
    # The seconds by which a node's clock is taken to be fast. Its events' times are already corrected.
    skews: Mapping[str | None, float] = field(default_factory=dict)

    def __post_init__(self, extracted: Iterable[Event], marks: Iterable[Progress]) -> None:
        scope = self.scope
        self.workload = scope.workload
        self.job_logs = [source for source in self.sources if source.log_class == "job"]
        self.has_job_log = any(log.lines_read for log in self.job_logs)
        self.hosts = Hosts(scope.workload.nodes)
        # Facts describe the job or a node, and are never a cause or a consequence.
        self.facts: list[Event] = []
        self._status: dict[Event, Status] = {}
        # Rules look up the status of every event, and a method would double the cost.
        self.status: Callable[[Event], Status] = self._status.__getitem__
        self._cached: dict[Callable[..., Any], Any] = {}
        # The events of a standing, and the related ones with given tags, until a standing changes.
        self._selections: dict[Standing | tuple[str, ...], list[Event]] = {}
        self._reaches = cache(lambda cause, effects: self.causes[cause].reaches(effects))
        self._tagged: dict[tuple[str, ...], list[Event]] = {}
        self._kinds: dict[tuple[int, str, str], _Kind] = {}
        self._noteworthy: set[Event] = set()
        self._onsets: dict[Event, Occurrence] = {}
        self._cached_sort_key = cache(self._sort_key)
        for event in extracted:
            if event.signature.role != "fact":
                self._add(event)
            elif in_window(event.first, scope) or event.signature.log == "node":
                self.facts.append(event)
        marks = [mark for mark in marks if in_window(mark.at, scope)]
        # These steps are not in `progress`, because their collectives never completed.
        # A watchdog also aborts a collective that lost a peer, and then prints its counts but no timeout.
        failures = self.ever_tagged("timeout", "work-counts")
        self.aborted_steps = find_aborted_steps(marks, failures, self.ever_tagged("restart"))
        self._progress_index = ProgressIndex([mark for mark in marks if mark not in self.aborted_steps], self._status)
        self.progress = self._progress_index.marks

    @property
    def events(self) -> list[Event]:
        return list(self._status)

    @property
    def candidates(self) -> list[Event]:
        """The events that may still be the root cause."""
        return self._with_standing("candidate")

    @property
    def consequences(self) -> list[Event]:
        """The events that so far count as downstream."""
        return self._with_standing("downstream")

    @property
    def related(self) -> list[Event]:
        """The candidates, then the consequences: every event that has not been ruled unrelated."""
        return self.candidates + self.consequences

    def tagged(self, *tags: str) -> list[Event]:
        """The related events that have any of the tags."""
        if tags not in self._selections:
            self._selections[tags] = self._still_related(self.ever_tagged(*tags))
        return list(self._selections[tags])

    def ever_tagged(self, *tags: str) -> list[Event]:
        """The events that have any of the tags, whatever the rules made of them."""
        if tags not in self._tagged:
            wanted = set(tags)
            self._tagged[tags] = self.of_kind(lambda event: not wanted.isdisjoint(event.tags))
        return list(self._tagged[tags])

    def of_kind(self, test: Callable[[Event], object]) -> list[Event]:
        """The events that pass a test, which may read only the signature, and the format and class of the log.

        The test runs on one event of each such kind, so that thousands of ranks with the same error cost nothing.
        """
        fitting = [kind.events for kind in self._kinds.values() if test(kind.events[0])]
        return list(fitting[0]) if len(fitting) == 1 else self._in_added_order(chain.from_iterable(fitting))

    def related_of_kind(self, test: Callable[[Event], object]) -> list[Event]:
        """Like `of_kind`, but without the events that have been ruled unrelated."""
        return self._still_related(self.of_kind(test))

    @property
    def noteworthy(self) -> list[Event]:
        """The events that some ruling gave a finding or a lead, or kept as an alternative."""
        return self._in_added_order(self._noteworthy)

    def artifacts(self, kind: type[T]) -> list[Artifact[T]]:
        """The files that were read whole, such as dumps, whose content is of this class."""
        return [Artifact(each.source, each.content) for each in self.all_artifacts if isinstance(each.content, kind)]

    def in_order(self, events: Iterable[Event]) -> list[Event]:
        """Sort by time as far as it is known, then by log and line, never by the order in which files were read."""
        return sorted(events, key=self._cached_sort_key)

    def weight(self, event: Event) -> Weight:
        return self._status[event].weight

    def is_candidate(self, event: Event) -> bool:
        return self._status[event].standing == "candidate"

    def is_dismissed(self, event: Event) -> bool:
        """Whether a rule has ruled the event unrelated. A harmless line is unrelated without a ruling."""
        status = self._status[event]
        return status.standing == "unrelated" and status.decided_by is not None

    def is_doubted(self, event: Event) -> bool:
        return any(ruling.doubt for ruling in self._status[event].rulings)

    def is_node_fault(self, event: Event) -> bool:
        return event.cause is not None and self.causes[event.cause].blames_node

    def is_firm_node_fault(self, event: Event) -> bool:
        return self.is_node_fault(event) and self.weight(event) == "firm"

    def blames_or_drains(self, event: Event) -> bool:
        return self._status[event].blames_node or self._status[event].drain

    def has_kind(self, event: Event, kind: CauseKind) -> bool:
        """Whether the event's cause is of this kind, such as "node_lost". A site's own cause can have a kind too."""
        return event.cause is not None and self.causes[event.cause].kind == kind

    def component_of(self, event: Event) -> Component | None:
        """The part of the cluster that the event's cause is about, such as "gpu" or "nvlink"."""
        return self.causes[event.cause].component if event.cause else None

    def node_of(self, event: Event) -> str | None:
        """The event's node, or else the job's only node."""
        return event.node or self.placement.node_of(None)[0]

    @cached_property
    def job_ids(self) -> frozenset[str]:
        """The ids that the job goes by: an array task has a second one, which its own log may show."""
        own = {event.fields.get("job") for event in (*self.events, *self.facts) if event.source.log_class == "job"}
        return self.scope.job_ids.union(filter(None, own))

    def progress_since(self, event: Event, until: Event | None = None) -> list[Progress]:
        """Progress logged after the event's last occurrence, and not after `until`."""
        return self._progress_index.since(event.source, event.last, until)

    def progress_after(self, event: Event, until: Event | None = None) -> Progress | None:
        """The last progress, if it shows that the job survived the event."""
        marks = self.progress_since(event, until)
        if not shows_survival(marks, event.last):
            return None
        return max(marks, key=lambda mark: (mark.at.earliest or 0, mark.source.part, mark.at.line))

    def onset(self, event: Event) -> Occurrence:
        """The event's first occurrence that the job did not survive."""
        if event.first is event.last or not self.progress:
            return event.first
        if event not in self._onsets:
            since = self._progress_index.since
            unsurvived = (at for at in event.occurrences if not shows_survival(since(event.source, at), at))
            self._onsets[event] = next(unsurvived, event.first)
        return self._onsets[event]

    def gap(self, first: Event, second: Event) -> float | None:
        """The fewest seconds by which `second` was logged after `first`; None if no clock can tell."""
        one, other = self.onset(first), self.onset(second)
        same_kernel = first.source is second.source and first.node == second.node
        if same_kernel and one.uptime is not None and other.uptime is not None:
            return other.uptime - one.uptime
        latest = one.latest
        if latest is None and first.from_job and self.workload.end:  # a job prints nothing once it has ended
            latest = max(self.workload.end.timestamp(), one.earliest or 0)
        return None if latest is None or other.earliest is None else other.earliest - latest

    def logged_before(self, first: Event, second: Event) -> bool:
        """Whether one writer, or the job in one log, printed `first` above `second`."""
        if first.source.log != second.source.log or not (first.node == second.node or first.from_job):
            return False
        return (first.source.part, self.onset(first).line) < (second.source.part, self.onset(second).line)

    def precedes(self, first: Event, second: Event) -> bool:
        """Whether `first` was certainly logged before `second`."""
        if (self.gap(first, second) or 0) > CLOCK_SKEW:
            return True
        return (self.gap(second, first) or 0) <= CLOCK_SKEW and self.logged_before(first, second)

    def explains(self, fault: Event, effect: Event) -> bool:
        """Whether `fault` can physically produce `effect`, where and when both happened."""
        if fault.cause is None or fault.name == effect.name:
            return False
        # A fault on the node where the program failed is no coincidence, even if the node's clock puts it later.
        same_node = effect.from_job and not fault.from_job and fault.node is not None and fault.node == effect.node
        max_delay = (REPORTING_SLACK if same_node else REPORTING_DELAY) + fault.signature.lag
        if (self.gap(effect, fault) or 0) > max_delay:
            return False
        return any(is_within_reach(reach, fault, effect) for reach in self.reaches(fault.cause, effect))

    def reaches(self, cause: str, effect: Event) -> list[Reach]:
        """How far away a cause can produce an event of this kind."""
        return self._reaches(cause, (effect.cause or "", effect.name))

    def apply(self, rulings: Iterable[Ruling]) -> None:
        """Record what one rule returned. Only the engine calls this."""
        self._cached.clear()
        for ruling in rulings:
            if (status := self._status.get(ruling.event)) is None:
                status = self._add(ruling.event)
                self._tagged.clear()
                self._selections.clear()
            status.rulings.append(ruling)
            if ruling.standing:
                if ruling.standing != status.standing:
                    self._selections.clear()
                status.standing, status.decided_by = ruling.standing, ruling
            if ruling.finding or ruling.lead or ruling.alternative:
                self._noteworthy.add(ruling.event)
            status.weight = ruling.weight or status.weight
            status.node = ruling.node or status.node
            status.ranks = status.ranks if ruling.ranks is None else ruling.ranks
            status.blames_node = status.blames_node if ruling.blames_node is None else ruling.blames_node
            status.drain = status.drain if ruling.drain is None else ruling.drain

    def _sort_key(self, event: Event) -> tuple[float, str, int, int]:
        at = event.first if event.first is event.last else self.onset(event)
        return int(at.earliest or at.latest or 0), event.source.log, event.source.part, at.line

    def _add(self, event: Event) -> Status:
        signature, source = event.signature, event.source
        key = id(signature), source.format, source.log_class
        if (kind := self._kinds.get(key)) is None:
            kind = self._kinds[key] = self._new_kind(signature)
        events, standing, blames, drain = kind
        events.append(event)
        ranks = () if event.rank is None else (event.rank,)
        status = Status(standing, signature.weight, ranks, event.node, blames, drain, len(self._status))
        self._status[event] = status
        return status

    def _new_kind(self, signature: Signature) -> _Kind:
        cause = self.causes[signature.cause] if signature.cause else None
        blames = bool(cause and cause.blames_node) if signature.blames_node is None else signature.blames_node
        drain = bool(blames and cause and cause.drain) if signature.drain is None else signature.drain
        return _Kind([], _INITIAL_STANDING.get(signature.role, "unrelated"), blames, drain)

    def _in_added_order(self, events: Iterable[Event]) -> list[Event]:
        return sorted(events, key=lambda event: self._status[event].index)

    def _still_related(self, events: list[Event]) -> list[Event]:
        by_standing: dict[Standing, list[Event]] = {"candidate": [], "downstream": [], "unrelated": []}
        for event in events:
            by_standing[self._status[event].standing].append(event)
        return by_standing["candidate"] + by_standing["downstream"]

    def _with_standing(self, standing: Standing) -> list[Event]:
        if standing not in self._selections:
            self._selections[standing] = [each for each, status in self._status.items() if status.standing == standing]
        return list(self._selections[standing])


def cached_between_rulings(function: Callable[[Timeline], T]) -> Callable[[Timeline], T]:
    """Cache a function of the timeline until a rule returns rulings. Callers must not edit the result."""

    def cached(job: Timeline) -> T:
        if function not in job._cached:
            job._cached[function] = function(job)
        result: T = job._cached[function]
        return result

    return cached


def in_window(at: Occurrence, scope: Scope) -> bool:
    """True unless the line is certainly outside the attempt."""
    opens, closes = scope.window
    return not ((at.latest is not None and at.latest < opens) or (at.earliest is not None and at.earliest > closes))


def is_within_reach(reach: Reach, one: Event, other: Event) -> bool:
    """Whether both events may be from the same job, node, GPU or process."""
    if reach == "job":
        return True
    if not may_be_equal(one.node, other.node):
        return False
    if reach == "process":
        return may_be_equal(one.rank, other.rank) and may_be_equal(one.task, other.task)
    return reach == "node" or may_be_equal(one.device, other.device)


def may_be_equal(one: object, other: object) -> bool:
    """True unless both values are known, and differ."""
    return one is None or other is None or one == other
