"""How fast a job ran, and how that compares with a good run."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from gpu_attribution.engine.model.parts import Evidence

Measure = Literal["step_seconds", "bus_bandwidth"]
Aspect = Literal["setting", "version", "transport", "placement", "workload"]


@dataclass(frozen=True, kw_only=True)
class Pace:
    step: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Bandwidth:
    """The bus bandwidth that nccl-tests measured: the median, if it ran several times."""

    collective: str | None
    ranks: int | None
    message_bytes: int
    gigabytes_per_second: float
    evidence: Evidence


@dataclass(frozen=True, kw_only=True)
class Setting:
    name: str
    # Several are joined by " | ", where nodes differ.
    value: str
    evidence: Evidence


@dataclass(frozen=True, kw_only=True)
class NcclSetup:
    """What NCCL logged with NCCL_DEBUG=INFO, and the variables that a capture found in the container."""

    settings: tuple[Setting, ...] = ()
    networks: tuple[str, ...] = ()
    transports: tuple[str, ...] = ()
    cuda_driver: str | None = None
    # The line that shows that its start-up was logged, so that a variable which is not named was not set.
    logged: Evidence | None = None
    nodes: int | None = None
    ranks: int | None = None
    nvlink_domains: int | None = None


@dataclass(frozen=True, kw_only=True)
class Performance:
    """The pace and the set-up of one run."""

    # The median.
    step_seconds: float | None = None
    first_step: int | None = None
    last_step: int | None = None
    first_progress_time: datetime | None = None
    last_progress_time: datetime | None = None
    batch_size: int | None = None
    # At most 100, each the median of a stretch of the run.
    paces: tuple[Pace, ...] = ()
    # The step at which perf.step_time_regression began.
    slower_from_step: int | None = None
    # The largest messages of each test.
    bandwidths: tuple[Bandwidth, ...] = ()
    nccl: NcclSetup | None = None
    # What an NCCL topology file among the evidence describes.
    topology: str | None = None
    # The hosts that NCCL or nccl-tests name, as a hostlist, where the workload lists none.
    hosts: str | None = None

    def largest_messages(self) -> list[Bandwidth]:
        return list({(each.collective, each.ranks): each for each in self.bandwidths}.values())


@dataclass(frozen=True, kw_only=True)
class Gap:
    measure: Measure
    # Which test, for a bandwidth.
    test: str | None
    value: float
    baseline_value: float
    # How much longer the same work takes; negative if this run is the faster.
    slower_percent: float


@dataclass(frozen=True, kw_only=True)
class Difference:
    aspect: Aspect
    name: str
    # Null: not set.
    value: str | None
    baseline_value: str | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What differs from a good run."""

    # The good run, as it was asked for.
    name: str = ""
    summary: str = ""
    gaps: tuple[Gap, ...] = ()
    differences: tuple[Difference, ...] = ()
    # What could not be compared, and why.
    caveats: tuple[str, ...] = ()
