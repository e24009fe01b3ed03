"""Finding ids, tags and small questions about events that rules of several phases use."""

from collections import defaultdict
from collections.abc import Iterable
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

from gpu_attribution.engine import Event, Ruling, Timeline, unrelated, upheld
from gpu_attribution.engine.correlate.timeline import cached_between_rulings
from gpu_attribution.engine.model.definitions import CauseKind, Component
from gpu_attribution.engine.model.events import Occurrence

# The findings that a node's fault becomes when it is not the cause.
OUT_OF_SCOPE = "fault.out_of_scope"
SURVIVED = "fault.survived"
AFTER_THE_FAILURE = "fault.after_failure"
NOT_THE_CAUSE = "fault.not_the_cause"

# Tags that rules put on the events that they derive. data/tags.toml gives their meanings.
FROM_DUMPS = "from-dumps"
AWAITED = "awaited"

# The format of the source that holds Kubernetes' own record of a job.
KUBERNETES = "kubernetes"

_SIGNALS_SENT_BY_LAUNCHERS = (SIGHUP, SIGINT, SIGKILL, SIGTERM)


def dismiss(job: Timeline, event: Event, reason: str, finding: str, *, alternative: bool = False) -> Ruling:
    """Rule an event unrelated. If it is a node's fault, keep it as a finding, since the node may still need repair."""
    is_worth_reporting = job.is_node_fault(event) or job.status(event).drain
    return unrelated(event, reason, finding=finding if is_worth_reporting else None, alternative=alternative)


def without_blame(event: Event, reason: str) -> Ruling:
    """Keep an event as a candidate, but neither blame nor drain its node."""
    return upheld(event, reason, blames_node=False, drain=False)


def component_of(job: Timeline, event: Event) -> Component | None:
    """The part of the cluster that the event's cause is about, such as "gpu" or "nvlink"."""
    return job.causes[event.cause].component if event.cause else None


def has_kind(job: Timeline, event: Event, kind: CauseKind) -> bool:
    """Whether the event's cause is of this kind, such as "node_lost". A site's own cause can have a kind too."""
    return event.cause is not None and job.causes[event.cause].kind == kind


def blames_or_drains(job: Timeline, event: Event) -> bool:
    return job.status(event).blames_node or job.status(event).drain


def is_undecided(job: Timeline, event: Event) -> bool:
    """Whether the event is a candidate, or no rule has decided on it yet."""
    return job.status(event).standing == "candidate" or job.status(event).decided_by is None


def follows_kill(job: Timeline, event: Event) -> bool:
    """Whether a rule has made the event a consequence of a scheduler's kill."""
    ruling = job.status(event).decided_by
    return bool(ruling and ruling.follows and "kill" in ruling.follows.tags)


def is_uncaught(event: Event) -> bool:
    """Whether an exception ended its process. PyTorch puts `[rankN]:` before a traceback only in that case."""
    return event.from_job and f"[rank{event.rank}]: ".encode() in event.last.raw and b"Error" in event.last.raw


def timeout_of(event: Event) -> float | None:
    """How many seconds a watchdog waited before it printed this line."""
    if "timeout_ms" not in event.fields and "timeout_s" not in event.fields:
        return None
    milliseconds = event.number("timeout_ms")
    return milliseconds / 1000 if milliseconds else event.number("timeout_s")


def time_or_uptime(at: Occurrence) -> float:
    """A time by which lines of one log can be compared; 0 if the line has none."""
    return at.time or at.uptime or 0


def times_of(events: Iterable[Event]) -> list[float]:
    return [at.time for event in events for at in event.occurrences if at.time is not None]


def ranks_of(events: Iterable[Event]) -> set[int]:
    return {event.rank for event in events if event.rank is not None}


def node_of(job: Timeline, event: Event) -> str | None:
    """The event's node, or else the job's only node."""
    return event.node or job.placement.node_of(None)[0]


def rank_of(job: Timeline, event: Event) -> int | None:
    """The global rank that a launcher's line is about. An srun task is a rank only if srun started the ranks."""
    if event.rank is not None:
        return event.rank
    if len(job.workload.nodes) == 1 and "local_rank" in event.fields:
        return event.number("local_rank")
    return event.task if "task" in event.tags and job.placement.tasks_are_ranks else None


def parse_ranks(text: str) -> list[int]:
    """The ranks in a comma-separated list."""
    return [int(rank) for rank in text.split(",") if rank.strip().isdecimal()]


def failed_workers(job: Timeline) -> list[Event]:
    """The launcher's reports of workers that failed by themselves: not killed by it, and not after losing a peer."""
    victims = ranks_of(job.tagged("timeout", "peer"))
    reports = job.tagged("summary") or job.in_order(job.tagged("task"))[:1]
    return [
        event
        for event in reports
        if event.number("signal") not in _SIGNALS_SENT_BY_LAUNCHERS and rank_of(job, event) not in victims
    ]


def is_kubernetes_record(event: Event) -> bool:
    """Whether the event comes from Kubernetes' own record, and not from a log that imitates it."""
    return event.source.format == KUBERNETES


@cached_between_rulings
def kubernetes_records(job: Timeline) -> defaultdict[str, dict[str | None, list[Event]]]:
    """The events of Kubernetes' own record by tag and then by node, including those after the job's window."""
    records: defaultdict[str, dict[str | None, list[Event]]] = defaultdict(dict)
    for event in filter(is_kubernetes_record, job.of_kind(is_kubernetes_record) + job.facts):
        for tag in event.tags:
            records[tag].setdefault(event.node, []).append(event)
    return records


def pod_of(event: Event) -> str:
    """The UID of the pod that a line names. In a cgroup's name, systemd writes its hyphens as underscores."""
    return event.fields.get("pod", "").replace("_", "-")
