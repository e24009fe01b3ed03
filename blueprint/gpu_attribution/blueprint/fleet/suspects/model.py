"""The result of `fleet suspects`. Scripts depend on these names; see docs/how-to/suspects.md."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from gpu_attribution.engine import Gpu

LINK_ADVICE = "Drain the node, reseat the tray or its cables, and test the link."

SuspectKind = Literal["node", "gpu", "nvlink", "host_port", "switch_port", "switch"]
IncidentKind = Literal["rack", "power", "file_system", "network", "cluster"]
# What each kind of suspect or incident is called in the terminal and on pages.
KINDS = {kind: kind.replace("_", " ") for kind in get_args(SuspectKind) + get_args(IncidentKind)}
KINDS |= {"gpu": "GPU", "nvlink": "NVLink"}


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
    # The node itself, or the one that holds the part. For a switch, those cabled to it. If undecided, all candidates.
    nodes: tuple[str, ...]
    reason: str
    advice: str
    gpu: Gpu | None = None
    link: int | None = None
    port: str | None = None
    switch: str | None = None
    switch_port: str | None = None
    # Its failures or errors without their repeats, and how many its peers have in the same amount of work.
    count: int
    expected: float
    users: int | None = None
    first_time: datetime
    last_time: datetime
    # The latest jobs that it affected, and the number of all of them.
    jobs: tuple[JobShown, ...] = ()
    job_count: int = 0
    # For a link that was found by its counters: the counter that is too high, and the last week's readings.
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
    # A hostlist of the nodes on which the failures began.
    nodes: str
    users: int
    jobs: tuple[JobShown, ...] = ()
    job_count: int = 0


@dataclass(frozen=True, kw_only=True)
class Survey:
    since: datetime
    until: datetime
    cluster: str | None
    # How many nodes and failures were compared.
    nodes: int
    failures: int
    suspects: tuple[Suspect, ...]
    # Outliers whose evidence does not settle what is at fault. None of them is in `exclude`.
    undecided: tuple[Suspect, ...]
    incidents: tuple[Incident, ...]
    # A hostlist for each cluster; jobs with no cluster are under "".
    exclude: dict[str, str]
    notes: tuple[str, ...]

    @property
    def excluded(self) -> frozenset[tuple[str, str]]:
        """The cluster and name of each node to exclude. A suspect switch excludes none, as its nodes are healthy."""
        in_nodes = (each for each in self.suspects if each.kind != "switch")
        return frozenset((each.cluster or "", node) for each in in_nodes for node in each.nodes)


class Detection(NamedTuple):
    """A suspect with the ids of its attempts, before those are looked up."""

    suspect: Suspect
    attempts: list[int]
    decided: bool = True

    @property
    def place(self) -> tuple[object, ...]:
        suspect = self.suspect
        return suspect.kind, suspect.cluster, suspect.nodes, suspect.gpu and suspect.gpu.pci_address
