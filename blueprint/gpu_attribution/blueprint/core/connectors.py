"""What a site implements to add a scheduler, a source of evidence or an output. See docs/how-to/connectors.md."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from gpu_attribution.engine import Coverage, Observation, Workload

T = TypeVar("T")

# Begins the error of a Coverage whose backend answered with only a part of what it holds. A later try may get it all.
PARTIAL_ANSWER = "the server warns"


class BackendError(Exception):
    """A backend did not give what was asked. The message names the cause, and what to fix if that is known."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        # Whether the same call may succeed a moment later.
        self.transient = transient


class PodLog(NamedTuple):
    container: str
    # Whether it is of the instance before the container's last restart.
    previous: bool
    started: datetime | None


class Pod(NamedTuple):
    name: str
    node: str
    began: datetime
    # None unless the pod is exactly one rank.
    rank: int | None
    logs: tuple[PodLog, ...]
    # Why its kubelet cannot give its logs, if it cannot.
    missing: str | None


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One run of a job, as its scheduler knows it. `workload.start` is None if it never started."""

    workload: Workload
    submitted: datetime | None = None
    # When the job ran again, if it did.
    next_start: datetime | None = None
    # When each of the job's attempts started, and whether each adds to the log instead of emptying it.
    all_starts: tuple[datetime, ...] = ()
    appends: bool = False
    # Other ids that the job goes by in logs and labels.
    aliases: frozenset[str] = frozenset()
    uid: int | None = None
    # Path templates of the job's own output, and the values of placeholders beyond the workload's.
    logs: tuple[str, ...] = ()
    placeholders: Mapping[str, str] = field(default_factory=dict)
    # The scheduler's own text, by the name to quote it under.
    records: Mapping[str, str] = field(default_factory=dict)
    # When the scheduler said all this, if that may have been a while ago.
    as_of: datetime | None = field(default=None, compare=False)
    # What the scheduler could not tell.
    coverage: tuple[Coverage, ...] = ()
    # On Kubernetes; those that failed first come first.
    pods: tuple[Pod, ...] = ()
    # How many nodes the job asked to have together in each NVLink domain.
    segment: int | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    """What to collect: the evidence of an attempt, from `start` to `end`."""

    attempt: Attempt
    start: datetime
    # A minute after the attempt ended, short of the next one; or now, if that is sooner.
    end: datetime
    # The zone of times that state none.
    timezone: str
    # On the clock of `time.monotonic`.
    deadline: float
    retries: int = 0

    @property
    def workload(self) -> Workload:
        return self.attempt.workload

    def seconds_left(self) -> float:
        """Raises BackendError once there are none."""
        if (left := self.deadline - time.monotonic()) <= 0:
            raise BackendError("timed out")
        return left

    def retry(self, call: Callable[[], T]) -> T:
        """Make one call to a backend, again after each transient BackendError while there are retries and time."""
        return call_with_retries(call, self.retries, self.seconds_left())


@dataclass(frozen=True, kw_only=True)
class Question:
    """What a first diagnosis leaves open, and a second look at the nodes' logs may answer."""

    # The nodes whose logs could change the verdict.
    nodes: frozenset[str] = frozenset()
    # Those on which a fault would overturn it, and whose kernel log has no line at or after the failure.
    quiet: tuple[str, ...] = ()
    # Seconds since the epoch; 0 if the job has not ended.
    failed_at: float = 0
    # The nodes on which a fault from before the job, which lasts until a boot, would overturn it.
    earlier: frozenset[str] = frozenset()


def call_with_retries(call: Callable[[], T], retries: int, seconds: float) -> T:
    from tenacity import Retrying, retry_if_exception, stop_after_attempt, stop_before_delay, wait_exponential

    again = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, BackendError) and error.transient),
        stop=stop_after_attempt(retries + 1) | stop_before_delay(seconds),
        wait=wait_exponential(multiplier=0.25, max=5),
        reraise=True,
    )
    try:
        return again(call)
    except BackendError as error:
        error.transient = False  # or the caller would try it all again on top
        raise


class Scheduler(Protocol):
    """For alerts on stalls, it may also have `running(wanted)`, which gives the attempts that are under way.

    With `alongside(workload)`, which gives the user's other attempts of the same time, shared logs are noticed. For a
    workload without a user, it gives anyone's.
    """

    def attempts(self, job_id: str, cluster: str | None) -> Sequence[Attempt]:
        """Every attempt of a job, oldest first; none if the scheduler does not know the job."""

    def ended(self, since: datetime, until: datetime, wanted: Callable[[Workload], bool]) -> Iterable[Attempt]:
        """The attempts that ended in a period. `wanted` tells from a cluster, id and start if one is still needed."""


class Collector(Protocol):
    def collect(self, request: Request) -> Iterable[Observation | Coverage]:
        """The evidence, and a Coverage for whatever is missing. What is yielded before an exception is kept."""


@dataclass(frozen=True, kw_only=True)
class CollectorTraits:
    """What the service needs to know about a collector, which may give it as the attribute `traits`."""

    # The kinds of evidence that the collector may give.
    reads: tuple[Literal["job_logs", "node_logs", "metrics"], ...] = ("job_logs", "node_logs")
    # Tells from a scheduler's name whether the collector has anything to read for that scheduler's jobs.
    serves: Callable[[str | None], bool] = lambda _: True
    # `attribution check` tries a collector that has no `check()` on recent jobs. It calls the evidence by `label`,
    # and advises `fixes` (keyed by a part of an error's text), or `missing_nodes_fix` if some node gave nothing.
    label: str = "evidence"
    fixes: Mapping[str, str] = field(default_factory=dict)
    missing_nodes_fix: str | None = None

    @property
    def reads_only_job_logs(self) -> bool:
        return self.reads == ("job_logs",)


def traits_of(collector: Collector) -> CollectorTraits:
    traits = getattr(collector, "traits", None)
    return traits if isinstance(traits, CollectorTraits) else CollectorTraits()


class Output(Protocol):
    def publish(self, records: Sequence[Mapping[str, Any]]) -> None:
        """Pass on stored diagnoses, or raise. After a crash, the last of them may be offered a second time."""
