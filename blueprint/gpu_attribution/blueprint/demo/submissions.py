"""The jobs that are submitted in the demo's month: a script of notable ones, and random ordinary ones."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from random import Random

from gpu_attribution.blueprint.demo import job_faults, node_faults
from gpu_attribution.blueprint.demo.clusters import (
    ABLATIONS,
    FRONTIER,
    POST_TRAINING,
    PRETRAINING,
    PROJECTS,
    VISION,
    Project,
)
from gpu_attribution.blueprint.demo.jobs import Scenario, SurvivedFault

DAYS = 30
# How long ago the outage of Loki began and ended.
LOKI_OUTAGE = (timedelta(days=13.2), timedelta(days=11.9))
# The log shipper on these nodes has been broken all month.
NODES_WITHOUT_SYSLOG = frozenset({"r12-t04", "r12-t05", "r33-t16", "r50-t11", "r61-t02"})

_FAULTS_PER_NODE_DAY = 0.005
_MISHAP_CHANCE = 0.04
_BACKFILL_PREEMPTION_CHANCE = 0.05
_SURVIVED_FAULT_CHANCE = 0.015
_REQUEUE_CHANCE = 0.6
_MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class RunPlan:
    """An attempt that has no nodes yet. `node` and `gpu` fix where its fault strikes."""

    hours: float
    scenario: Scenario = job_faults.SUCCESS
    node: str | None = None
    gpu: int | None = None
    survived: SurvivedFault | None = None


@dataclass(frozen=True)
class Submission:
    days_ago: float
    project: Project
    size: int
    runs: tuple[RunPlan, ...]


def _job(days_ago: float, project: Project, size: int, *runs: RunPlan) -> Submission:
    return Submission(days_ago, project, size, runs)


_bad_memory = partial(RunPlan, scenario=node_faults.GPU_MEMORY, node="r07-t12", gpu=2)
_bad_nvlink = partial(RunPlan, scenario=node_faults.NVLINK, node="r41-t03", gpu=1)
_bad_cable = partial(RunPlan, scenario=node_faults.INFINIBAND, node="r58-t09", gpu=3)
_STALL = RunPlan(3.1, job_faults.UNEXPLAINED_STALL)

# The large failure that the dashboard's screenshots show.
HEADLINE_ID = 482113
HEADLINE = _job(1.05, FRONTIER, 1024, RunPlan(21.4, node_faults.OFF_THE_BUS, "r23-t09", 3, node_faults.LINK_FLAP))

SCRIPTED = (
    HEADLINE,
    _job(27.5, FRONTIER, 1024, RunPlan(22.5)),
    _job(21.6, FRONTIER, 1024, RunPlan(9.2, node_faults.NODE_LOST), RunPlan(23.1)),
    _job(16.4, FRONTIER, 1024, RunPlan(23.6)),
    _job(7.3, FRONTIER, 1024, _bad_nvlink(11.7), RunPlan(20.8)),
    # Three nodes keep failing.
    _job(24.2, PRETRAINING, 128, _bad_memory(7.5), RunPlan(4.1, node_faults.GPU_FIRMWARE), RunPlan(11.0)),
    _job(14.9, POST_TRAINING, 32, _bad_memory(5.3), RunPlan(6.2)),
    _job(4.6, PRETRAINING, 64, _bad_memory(13.9)),
    _job(0.14, POST_TRAINING, 16, _bad_memory(2.2)),
    _job(18.8, PRETRAINING, 256, _bad_nvlink(10.4), RunPlan(12.7)),
    _job(2.9, POST_TRAINING, 16, _bad_nvlink(3.6)),
    _job(25.6, PRETRAINING, 64, _bad_cable(6.8)),
    _job(9.4, PRETRAINING, 128, _bad_cable(15.1), RunPlan(7.9)),
    # These causes are so rare that the random jobs might not have them.
    _job(10.6, PRETRAINING, 64, RunPlan(8.3, node_faults.SWITCH_TRAY)),
    _job(3.8, PRETRAINING, 64, RunPlan(5.9, node_faults.TWO_FAULTS)),
    _job(22.7, POST_TRAINING, 16, RunPlan(0, node_faults.FABRIC_MANAGER), RunPlan(8.4)),
    _job(5.2, VISION, 8, RunPlan(0, node_faults.FABRIC_MANAGER)),
    _job(2.3, POST_TRAINING, 16, RunPlan(4.7, job_faults.HANG, survived=node_faults.CORRECTED_PCIE)),
    _job(1.7, VISION, 8, RunPlan(6.1, job_faults.DISK_FULL, survived=node_faults.PENDING_REMAP)),
    _job(6.4, ABLATIONS, 4, RunPlan(1.2, job_faults.PREEMPTED), RunPlan(0.8, job_faults.PREEMPTED), RunPlan(3.3)),
    _job(8.1, VISION, 4, RunPlan(2.4, job_faults.NO_LOG)),
    # A driver upgrade misses some nodes.
    *(_job(19.4 - 0.11 * turn, VISION, 8, RunPlan(0, node_faults.DRIVER_MISMATCH)) for turn in range(4)),
    # Lustre fails under jobs that began at different times.
    *(_job(8.6 + hours / 24, POST_TRAINING, 16, RunPlan(hours, job_faults.LUSTRE)) for hours in (1, 2.5, 4, 5.5, 9)),
    # Jobs stall while Loki is down.
    *(_job(13.1 - 0.2 * turn, POST_TRAINING, size, _STALL) for turn, size in enumerate((16, 32, 8, 16))),
)


def random_submissions(now: datetime, random: Random) -> Iterator[Submission]:
    """Fewer jobs are submitted at night and at weekends."""
    hours_ago = range(1, DAYS * 24)
    times = (now - timedelta(hours=hours) for hours in hours_ago)
    demand = [(1 if time.weekday() < 5 else 0.4) * (1 if 8 <= time.hour < 20 else 0.35) for time in times]
    for project in PROJECTS:
        for hours in random.choices(hours_ago, demand, k=project.per_month):
            size = random.choice(project.sizes)
            yield _job((hours + random.random()) / 24, project, size, *_random_runs(project, size, random))


def _random_runs(project: Project, size: int, random: Random) -> Iterator[RunPlan]:
    time_limit = math.ceil(random.uniform(*project.hours))
    for _ in range(_MAX_ATTEMPTS):
        run = _random_run(project, size, time_limit, random)
        yield run
        interrupted = run.scenario in node_faults.HARDWARE_FAULTS or run.scenario is job_faults.PREEMPTED
        if not interrupted or random.random() > _REQUEUE_CHANCE:
            return


def _random_run(project: Project, size: int, time_limit: int, random: Random) -> RunPlan:
    hours = time_limit * random.uniform(0.6, 0.97)
    has_survived_fault = random.random() < _SURVIVED_FAULT_CHANCE and size > 1
    survived = random.choice(node_faults.SURVIVED_FAULTS) if has_survived_fault else None
    # A program's mistakes show early. Hardware fails in proportion to the nodes and the hours.
    if random.random() < project.mistake_chance:
        return RunPlan(0.3 + hours * random.random() ** 3, _pick(job_faults.MISTAKES, size, random))
    hours_to_fault = 24 * random.expovariate(_FAULTS_PER_NODE_DAY * size)
    if 0.5 < hours_to_fault < hours and any(each.min_nodes <= size for each in node_faults.HARDWARE_FAULTS):
        return RunPlan(hours_to_fault, _pick(node_faults.HARDWARE_FAULTS, size, random), survived=survived)
    if project.partition == "backfill" and random.random() < _BACKFILL_PREEMPTION_CHANCE:
        return RunPlan(hours * random.uniform(0.4, 1), job_faults.PREEMPTED)
    if random.random() < _MISHAP_CHANCE:
        mishap = _pick(job_faults.MISHAPS, size, random)
        return RunPlan(time_limit if mishap is job_faults.TIME_LIMIT else hours * random.uniform(0.4, 1), mishap)
    return RunPlan(hours, survived=survived)


def _pick(weights: Mapping[Scenario, int], size: int, random: Random) -> Scenario:
    fitting = [scenario for scenario in weights if scenario.min_nodes <= size <= scenario.max_nodes]
    return random.choices(fitting, [weights[scenario] for scenario in fitting])[0]
