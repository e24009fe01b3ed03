"""The events that every demo has, placed by how long ago they began. Chance supplies the other jobs."""

from dataclasses import dataclass
from datetime import timedelta

from gpu_attribution.blueprint.demo import job_faults, node_faults
from gpu_attribution.blueprint.demo.clusters import ABLATIONS, FRONTIER, POST_TRAINING, PRETRAINING, VISION, Project
from gpu_attribution.blueprint.demo.jobs import Scenario, SurvivedFault
from gpu_attribution.blueprint.demo.node_faults import CORRECTED_PCIE, LINK_FLAP, PENDING_REMAP


@dataclass(frozen=True)
class PlannedRun:
    """An attempt that is yet to be placed."""

    hours: float
    scenario: Scenario
    node: str | None = None
    gpu: int | None = None
    aside: SurvivedFault | None = None


@dataclass(frozen=True)
class Submission:
    days_ago: float
    project: Project
    size: int
    runs: tuple[PlannedRun, ...]


def _episode(days_ago: float, project: Project, size: int, *runs: PlannedRun) -> Submission:
    return Submission(days_ago, project, size, runs)


def _bad_memory(hours: float) -> PlannedRun:
    return PlannedRun(hours, node_faults.GPU_MEMORY, "r07-t12", gpu=2)


def _bad_nvlink(hours: float) -> PlannedRun:
    return PlannedRun(hours, node_faults.NVLINK, "r41-t03", gpu=1)


def _bad_cable(hours: float) -> PlannedRun:
    return PlannedRun(hours, node_faults.INFINIBAND, "r58-t09", gpu=3)


# How long ago it began and ended.
LOKI_OUTAGE = (timedelta(days=13.2), timedelta(days=11.9))
# Their log shipper has been broken all month.
UNHEARD = frozenset({"r12-t04", "r12-t05", "r33-t16", "r50-t11", "r61-t02"})

HEADLINE_ID = 482113
HEADLINE = _episode(1.05, FRONTIER, 1024, PlannedRun(21.4, node_faults.OFF_THE_BUS, "r23-t09", 3, LINK_FLAP))

_DONE = job_faults.SUCCESS
_STALL = job_faults.UNEXPLAINED_STALL
EPISODES = (
    HEADLINE,
    _episode(27.5, FRONTIER, 1024, PlannedRun(22.5, _DONE)),
    _episode(21.6, FRONTIER, 1024, PlannedRun(9.2, node_faults.NODE_LOST), PlannedRun(23.1, _DONE)),
    _episode(16.4, FRONTIER, 1024, PlannedRun(23.6, _DONE)),
    _episode(7.3, FRONTIER, 1024, _bad_nvlink(11.7), PlannedRun(20.8, _DONE)),
    # Three nodes keep failing.
    _episode(
        24.2, PRETRAINING, 128, _bad_memory(7.5), PlannedRun(4.1, node_faults.GPU_FIRMWARE), PlannedRun(11.0, _DONE)
    ),
    _episode(14.9, POST_TRAINING, 32, _bad_memory(5.3), PlannedRun(6.2, _DONE)),
    _episode(4.6, PRETRAINING, 64, _bad_memory(13.9)),
    _episode(0.14, POST_TRAINING, 16, _bad_memory(2.2)),
    _episode(18.8, PRETRAINING, 256, _bad_nvlink(10.4), PlannedRun(12.7, _DONE)),
    _episode(2.9, POST_TRAINING, 16, _bad_nvlink(3.6)),
    _episode(25.6, PRETRAINING, 64, _bad_cable(6.8)),
    _episode(9.4, PRETRAINING, 128, _bad_cable(15.1), PlannedRun(7.9, _DONE)),
    # Rare causes, which chance might leave out.
    _episode(10.6, PRETRAINING, 64, PlannedRun(8.3, node_faults.SWITCH_TRAY)),
    _episode(3.8, PRETRAINING, 64, PlannedRun(5.9, node_faults.TWO_FAULTS)),
    _episode(22.7, POST_TRAINING, 16, PlannedRun(0, node_faults.FABRIC_MANAGER), PlannedRun(8.4, _DONE)),
    _episode(5.2, VISION, 8, PlannedRun(0, node_faults.FABRIC_MANAGER)),
    _episode(2.3, POST_TRAINING, 16, PlannedRun(4.7, job_faults.HANG, aside=CORRECTED_PCIE)),
    _episode(1.7, VISION, 8, PlannedRun(6.1, job_faults.DISK_FULL, aside=PENDING_REMAP)),
    _episode(
        6.4,
        ABLATIONS,
        4,
        PlannedRun(1.2, job_faults.PREEMPTED),
        PlannedRun(0.8, job_faults.PREEMPTED),
        PlannedRun(3.3, _DONE),
    ),
    _episode(8.1, VISION, 4, PlannedRun(2.4, job_faults.NO_LOG)),
    # A driver upgrade misses some nodes.
    *(_episode(19.4 - 0.11 * turn, VISION, 8, PlannedRun(0, node_faults.DRIVER_MISMATCH)) for turn in range(4)),
    # Lustre fails under jobs that began at different times.
    *(
        _episode(8.6 + hours / 24, POST_TRAINING, 16, PlannedRun(hours, job_faults.LUSTRE))
        for hours in (1, 2.5, 4, 5.5, 9)
    ),
    # Jobs stall while Loki is down.
    *(
        _episode(13.1 - 0.2 * turn, POST_TRAINING, size, PlannedRun(3.1, _STALL))
        for turn, size in enumerate((16, 32, 8, 16))
    ),
)
