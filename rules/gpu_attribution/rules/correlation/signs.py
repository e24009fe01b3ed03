"""Questions that several rules ask of a timeline."""

from collections import defaultdict
from collections.abc import Iterable

from gpu_attribution.engine import Event, Ruling, Timeline, unrelated

SIGABRT, SIGKILL = 6, 9
# The format of the record that is made of a Kueue job.
KUBERNETES = "kubernetes"
# Tags: an event that is worded from Flight Recorder dumps, and one that shows where the others were waiting for.
FROM_DUMPS, AWAITED = "from-dumps", "awaited"


def signal_of(event: Event) -> int | None:
    """The signal that ended a worker or a job."""
    return event.number("signal")


def timeout_of(event: Event) -> float | None:
    """How many seconds a watchdog waited before it printed this."""
    if "timeout_ms" not in event.fields and "timeout_s" not in event.fields:
        return None
    milliseconds = event.number("timeout_ms")
    return milliseconds / 1000 if milliseconds else event.number("timeout_s")


def is_uncaught(event: Event) -> bool:
    """PyTorch puts `[rankN]:` before a traceback only when the exception ends the process."""
    return event.from_job and f"[rank{event.rank}]: ".encode() in event.last.raw and b"Error" in event.last.raw


def standing_kills(job: Timeline) -> list[Event]:
    return job.in_order(event for event in job.candidates if "kill" in event.tags)


def is_recorded(event: Event) -> bool:
    """Whether Kubernetes' own record says this, and not a log that imitates it."""
    return event.source.format == KUBERNETES


def recorded(job: Timeline, tag: str) -> defaultdict[str | None, list[Event]]:
    """What Kubernetes' record says of each node, also after the job's window."""
    found: defaultdict[str | None, list[Event]] = defaultdict(list)
    for event in (*job.of_kind(is_recorded), *job.facts):
        if tag in event.tags and is_recorded(event):
            found[event.node].append(event)
    return found


def times_of(events: Iterable[Event]) -> list[float]:
    return [at.time for event in events for at in event.occurrences if at.time is not None]


def follows_kill(job: Timeline, event: Event) -> bool:
    ruling = job.status(event).decided_by
    return bool(ruling and ruling.follows and "kill" in ruling.follows.tags)


def is_open(job: Timeline, event: Event) -> bool:
    """Whether the event is a candidate, or context on which no rule has decided."""
    return job.status(event).standing == "candidate" or job.status(event).decided_by is None


def set_aside(job: Timeline, event: Event, reason: str, finding: str, *, alternative: bool = False) -> Ruling:
    """Rule an event unrelated. A node's fault that did not end this job is still worth knowing."""
    worth_knowing = job.is_node_fault(event) or job.status(event).drain
    return unrelated(event, reason, finding=finding if worth_knowing else None, alternative=alternative)
