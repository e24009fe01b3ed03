"""The record of an admission, which Kubernetes soon forgets.

It is stored as JSON, so a field cannot be renamed, and a new one needs a default.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

# With these reasons, the kubelet says only that it found the container gone.
_UNOBSERVED_REASONS = ("Unknown", "ContainerStatusUnknown")
_UNHEALTHY = re.compile(r"(?:unhealthy node\(s\)|node failures, including): ([\w., -]+)", re.ASCII)


class StatusNote(NamedTuple):
    """A Kubernetes condition or Event."""

    time: int
    # The object that it is about, as Kind/name.
    subject: str
    # An Event's type, or a condition's type and status, such as Ready=Unknown.
    what: str
    reason: str
    message: str


@dataclass(frozen=True)
class ContainerRun:
    """One instance of a container."""

    container: str
    # "container", "init" or "sidecar".
    role: str
    # How many times the container had been restarted before.
    number: int
    started: int | None
    finished: int | None = None
    exit_code: int | None = None
    reason: str = ""
    message: str = ""

    @property
    def observed_end(self) -> int | None:
        return None if self.reason in _UNOBSERVED_REASONS else self.finished


@dataclass
class PodRecord:
    name: str
    uid: str
    node: str | None
    # When the pod was scheduled; if that is not known, when it was created.
    began: int
    gpus: int = 0
    index: int | None = None
    rank: int | None = None
    runs: list[ContainerRun] = field(default_factory=list)
    # The containers that have a log, each with whether its previous instance has one too.
    logs: dict[str, bool] = field(default_factory=dict)
    # Why its containers were last seen waiting, and the notable conditions and Events of the pod.
    waiting: list[StatusNote] = field(default_factory=list)
    notes: list[StatusNote] = field(default_factory=list)
    # When its deletion was asked for, and when the kubelet last started and stopped a container, by its Events.
    deleted: int | None = None
    started: int | None = None
    stopped: int | None = None
    # For a pod that is gone: when it was last seen, and when it was first found missing.
    gone: tuple[int, int] | None = None
    # For a pod that its own kubelet marked as failed: the latest time in its status.
    failed: int | None = None

    @property
    def finished(self) -> int | None:
        """When the kubelet saw the pod's last main container end, or saw the pod fail to start."""
        latest = {run.container: run for run in self.runs if run.role == "container"}
        ends = [run.observed_end for run in latest.values()]
        if ends and all(ends):
            return max(filter(None, ends))
        if self.failed is None or any(run.started for run in self.runs if run.role == "container"):
            return None
        inits = {run.container: run for run in self.runs if run.role == "init"}
        if failures := [run.observed_end for run in inits.values() if run.exit_code and run.observed_end]:
            return max(failures)
        # After a reboot, a kubelet may also reject a pod that had been running.
        return None if self.runs or self.started else self.failed


@dataclass(frozen=True)
class Owner:
    kind: str
    name: str
    uid: str


@dataclass(frozen=True)
class Ending:
    time: int
    # "Finished", "Evicted", or "Vanished" for a Workload that was deleted first.
    what: str
    reason: str
    message: str = ""
    # False if `time` is only when it was last seen running.
    exact: bool = True


@dataclass
class Admission:
    """One period for which Kueue gave a Workload its quota. It is one attempt of the job."""

    namespace: str
    workload: str
    workload_uid: str
    # For a group of pods, or a Workload with no owner, this names the Workload itself.
    owner: Owner
    start: int | None
    ending: Ending | None = None
    queue: str | None = None
    priority_class: str | None = None
    gpus: int = 0
    evictions: int = 0
    # The nodes that Kueue itself named.
    assigned: list[str] = field(default_factory=list)
    pods: dict[str, PodRecord] = field(default_factory=dict)
    notes: list[StatusNote] = field(default_factory=list)
    # As of the latest look: the nodes that could serve no logs, and each failed read with whether it is temporary.
    unreachable: list[str] = field(default_factory=list)
    gaps: dict[str, bool] = field(default_factory=dict)
    first_seen: int = 0
    seen: int = 0
    slice_size: int | None = None

    @property
    def end(self) -> int | None:
        return self.ending.time if self.ending else None

    @property
    def time(self) -> int:
        return self.start or self.end or 0

    @property
    def unhealthy_nodes(self) -> list[str]:
        """The nodes that an eviction for NodeFailures names."""
        match = self.ending and self.ending.reason == "NodeFailures" and _UNHEALTHY.search(self.ending.message)
        return re.findall(r"[a-z0-9][a-z0-9.-]*", match[1]) if match else []

    @property
    def nodes(self) -> list[str]:
        pods = sorted(self.pods.values(), key=lambda pod: (pod.index is None, pod.index, pod.name, pod.began))
        return list(dict.fromkeys([*(pod.node for pod in pods if pod.node), *self.assigned]))
