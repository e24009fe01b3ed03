"""What `fleet suspects` answers. Scripts depend on these names; see docs/how-to/suspects.md."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, TypeVar

from gpu_attribution.engine import Gpu

MAX_JOBS_SHOWN = 20

SuspectKind = Literal["node", "gpu", "nvlink", "host_port", "switch_port", "switch"]
IncidentKind = Literal["rack", "power", "file_system", "network", "cluster"]
KINDS = {
    "node": "node",
    "gpu": "GPU",
    "nvlink": "NVLink",
    "host_port": "host port",
    "switch_port": "switch port",
    "switch": "switch",
    "rack": "rack",
    "power": "power",
    "file_system": "file system",
    "network": "network",
    "cluster": "cluster",
}


@dataclass(frozen=True, kw_only=True)
class JobShown:
    job_id: str
    attempt: int | None
    diagnosis_id: str
    time: datetime
    user: str | None
    cause: str
    node_count: int


@dataclass(frozen=True, kw_only=True)
class LinkReading:
    time: datetime
    errors: float
    recoveries: float


@dataclass(frozen=True, kw_only=True)
class Suspect:
    kind: SuspectKind
    cluster: str | None
    name: str
    # The node that it is or is in; for a switch, those cabled to it; if undecided, all that it may be.
    nodes: tuple[str, ...]
    reason: str
    advice: str
    gpu: Gpu | None = None
    link: int | None = None
    port: str | None = None
    switch: str | None = None
    switch_port: str | None = None
    # Separate failures or errors, repeats left out, and how many its peers have in as much work.
    count: int
    expected: float
    users: int | None = None
    first_time: datetime
    last_time: datetime
    # The latest jobs that show it, and how many do.
    jobs: tuple[JobShown, ...] = ()
    job_count: int = 0
    # For a link that its counters show: which of them stands out, and their last week.
    counter: str | None = None
    readings: tuple[LinkReading, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Incident:
    kind: IncidentKind
    cluster: str | None
    summary: str
    cause: str
    rack: str | None
    start: datetime
    end: datetime
    # A hostlist of the nodes on which it showed.
    nodes: str
    users: int
    jobs: tuple[JobShown, ...] = ()
    job_count: int = 0


@dataclass(frozen=True, kw_only=True)
class Survey:
    since: datetime
    until: datetime
    cluster: str | None
    # What was weighed.
    nodes: int
    failures: int
    suspects: tuple[Suspect, ...]
    # Evidence that stands out, and does not settle what is at fault. None of it is in `exclude`.
    undecided: tuple[Suspect, ...]
    incidents: tuple[Incident, ...]
    # A hostlist for each cluster; jobs with no cluster are under "".
    exclude: dict[str, str]
    notes: tuple[str, ...]

    @property
    def excluded(self) -> frozenset[tuple[str, str]]:
        """Clusters and nodes. A switch's nodes are healthy, and there are many."""
        own = (each for each in self.suspects if each.kind != "switch")
        return frozenset((each.cluster or "", node) for each in own for node in each.nodes)


class Detection(NamedTuple):
    """A suspect whose jobs are yet to be looked up."""

    suspect: Suspect
    attempts: list[int]
    decided: bool = True


Shown = TypeVar("Shown", Suspect, Incident)
