"""One attempt of a fictional job, and what was planted in it."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.demo.clusters import GPUS_PER_TRAY
from gpu_attribution.blueprint.demo.projects import Project

if TYPE_CHECKING:
    from gpu_attribution.blueprint.demo.logs import Logs

Writer = Callable[["Logs"], None]

# In seconds: how long a job outlives its fault, if the launcher stops it, or if it waits for the NCCL watchdog.
PROMPTLY = 45
AFTER_WATCHDOG = 660


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """How a job ends. Only `write` and the scheduler's record reach the engine; the rest is what it should find."""

    write: Writer
    cause: str
    state: str = "FAILED"
    lingers: int = PROMPTLY
    at_launch: bool = False
    # The sizes of job that it can befall, in nodes.
    smallest: int = 1
    largest: int = 1024
    # One is the struck node. Two are that and the bystander, and then neither can be named.
    broken_nodes: int = 0
    names_rank: bool = False


@dataclass(frozen=True)
class Aside:
    """A node's fault that did not end the job, and the finding that it should become."""

    write: Writer
    finding: str


@dataclass(frozen=True, kw_only=True)
class Job:
    id: int = 0
    attempt: int = 1
    project: Project
    name: str
    user: str
    nodes: tuple[str, ...]
    start: datetime
    end: datetime
    scenario: Scenario
    # Where the scenario strikes.
    node: str
    gpu: int
    aside: Aside | None = None
    loki_down: bool = False
    # Nodes whose syslog does not reach Loki.
    unheard: frozenset[str] = frozenset()

    @property
    def fault_time(self) -> datetime:
        return self.end - timedelta(seconds=self.scenario.lingers)

    @property
    def rank(self) -> int:
        return self.ranks_on(self.node)[self.gpu]

    @property
    def bystander(self) -> str:
        """A node far from the one that is struck."""
        return self.nodes[self.nodes.index(self.node) - len(self.nodes) // 2]

    @property
    def broken(self) -> tuple[str, ...]:
        return (self.node, self.bystander)[: self.scenario.broken_nodes]

    def ranks_on(self, node: str) -> range:
        first = self.nodes.index(node) * GPUS_PER_TRAY
        return range(first, first + GPUS_PER_TRAY)
