"""The demo's projects and the jobs that they submit: a script of notable ones, and random ordinary ones."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from random import Random

from gpu_attribution.blueprint.demo import scenarios
from gpu_attribution.blueprint.demo.clusters import SMALL, Project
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

FRONTIER = Project(
    account="foundation",
    partition="reserved",
    names=("moe-1t-pretrain",),
    users=("pretrain-bot",),
    sizes=(1024,),
    hours=(12, 24),
)
PRETRAINING = Project(
    account="foundation",
    names=("dense-70b-pretrain", "moe-120b-anneal", "long-context-256k", "video-diffusion-14b"),
    users=("pretrain-bot", "scaling-01", "scaling-02"),
    sizes=(64, 64, 128, 128, 256),
    hours=(8, 24),
    per_month=50,
    mistake_chance=0.06,
)
POST_TRAINING = Project(
    account="post-training",
    names=("grpo-math-70b", "grpo-code-32b", "sft-70b-chat", "reward-model-32b", "distill-8b"),
    users=("rl-runner", "tuning-02", "tuning-05", "tuning-11"),
    sizes=(8, 16, 16, 32),
    hours=(3, 16),
    per_month=200,
    mistake_chance=0.13,
)
VISION = Project(
    account="vision",
    names=("vit-g-contrastive", "video-tokenizer", "vlm-8b-captions", "depth-finetune"),
    users=("vision-03", "vision-07", "vision-12"),
    sizes=(2, 4, 4, 8, 16),
    hours=(2, 12),
    per_month=210,
    mistake_chance=0.14,
)
ABLATIONS = Project(
    account="research",
    partition="backfill",
    names=("lr-sweep-1b", "data-mix-3b", "fp8-ablation", "router-ablation", "speech-encoder"),
    users=("sweep-runner", "research-04", "research-09", "speech-02"),
    sizes=(1, 2, 2, 4, 8),
    hours=(1, 8),
    per_month=300,
    mistake_chance=0.15,
)
EVALUATION = Project(
    account="evals",
    partition="short",
    names=("eval-reasoning", "eval-code", "eval-long-context", "export-checkpoint"),
    users=("eval-bot",),
    sizes=(1, 1, 1, 2),
    hours=(0.5, 2),
    per_month=300,
    mistake_chance=0.04,
)
DEVELOPMENT = Project(
    cluster=SMALL,
    account="research",
    partition="dev",
    names=("smoke-test", "kernel-bench", "debug-dataloader", "lora-8b", "profile-step"),
    users=("ci-runner", "research-04", "research-09", "tuning-05", "vision-07"),
    sizes=(1, 1, 1, 2, 2, 4),
    hours=(0.5, 4),
    per_month=240,
    mistake_chance=0.2,
)
PROJECTS = (PRETRAINING, POST_TRAINING, VISION, ABLATIONS, EVALUATION, DEVELOPMENT)


@dataclass(frozen=True)
class RunPlan:
    """An attempt that has no nodes yet. `node` and `gpu` fix where its fault strikes."""

    hours: float
    scenario: Scenario = scenarios.SUCCESS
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


_bad_memory = partial(RunPlan, scenario=scenarios.GPU_MEMORY, node="r07-t12", gpu=2)
_bad_nvlink = partial(RunPlan, scenario=scenarios.NVLINK, node="r41-t03", gpu=1)
_bad_cable = partial(RunPlan, scenario=scenarios.INFINIBAND, node="r58-t09", gpu=3)
_STALL = RunPlan(3.1, scenarios.UNEXPLAINED_STALL)

# The large failure that the dashboard's screenshots show.
HEADLINE_ID = 482113
HEADLINE = _job(1.05, FRONTIER, 1024, RunPlan(21.4, scenarios.OFF_THE_BUS, "r23-t09", 3, scenarios.LINK_FLAP))

SCRIPTED = (
    HEADLINE,
    _job(27.5, FRONTIER, 1024, RunPlan(22.5)),
    _job(21.6, FRONTIER, 1024, RunPlan(9.2, scenarios.NODE_LOST), RunPlan(23.1)),
    _job(16.4, FRONTIER, 1024, RunPlan(23.6)),
    _job(7.3, FRONTIER, 1024, _bad_nvlink(11.7), RunPlan(20.8)),
    # Three nodes keep failing.
    _job(24.2, PRETRAINING, 128, _bad_memory(7.5), RunPlan(4.1, scenarios.GPU_FIRMWARE), RunPlan(11.0)),
    _job(14.9, POST_TRAINING, 32, _bad_memory(5.3), RunPlan(6.2)),
    _job(4.6, PRETRAINING, 64, _bad_memory(13.9)),
    _job(0.14, POST_TRAINING, 16, _bad_memory(2.2)),
    _job(18.8, PRETRAINING, 256, _bad_nvlink(10.4), RunPlan(12.7)),
    _job(2.9, POST_TRAINING, 16, _bad_nvlink(3.6)),
    _job(25.6, PRETRAINING, 64, _bad_cable(6.8)),
    _job(9.4, PRETRAINING, 128, _bad_cable(15.1), RunPlan(7.9)),
    # These causes are so rare that the random jobs might not have them.
    _job(10.6, PRETRAINING, 64, RunPlan(8.3, scenarios.SWITCH_TRAY)),
    _job(3.8, PRETRAINING, 64, RunPlan(5.9, scenarios.TWO_FAULTS)),
    _job(22.7, POST_TRAINING, 16, RunPlan(0, scenarios.FABRIC_MANAGER), RunPlan(8.4)),
    _job(5.2, VISION, 8, RunPlan(0, scenarios.FABRIC_MANAGER)),
    _job(2.3, POST_TRAINING, 16, RunPlan(4.7, scenarios.HANG, survived=scenarios.CORRECTED_PCIE)),
    _job(1.7, VISION, 8, RunPlan(6.1, scenarios.DISK_FULL, survived=scenarios.PENDING_REMAP)),
    _job(6.4, ABLATIONS, 4, RunPlan(1.2, scenarios.PREEMPTED), RunPlan(0.8, scenarios.PREEMPTED), RunPlan(3.3)),
    _job(8.1, VISION, 4, RunPlan(2.4, scenarios.NO_LOG)),
    # A driver upgrade misses some nodes.
    *(_job(19.4 - 0.11 * turn, VISION, 8, RunPlan(0, scenarios.DRIVER_MISMATCH)) for turn in range(4)),
    # Lustre fails under jobs that began at different times.
    *(_job(8.6 + hours / 24, POST_TRAINING, 16, RunPlan(hours, scenarios.LUSTRE)) for hours in (1, 2.5, 4, 5.5, 9)),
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
        interrupted = run.scenario in scenarios.HARDWARE_FAULTS or run.scenario is scenarios.PREEMPTED
        if not interrupted or random.random() > _REQUEUE_CHANCE:
            return


def _random_run(project: Project, size: int, time_limit: int, random: Random) -> RunPlan:
    hours = time_limit * random.uniform(0.6, 0.97)
    has_survived_fault = random.random() < _SURVIVED_FAULT_CHANCE and size > 1
    survived = random.choice(scenarios.SURVIVED_FAULTS) if has_survived_fault else None
    # A program's mistakes show early. Hardware fails in proportion to the nodes and the hours.
    if random.random() < project.mistake_chance:
        return RunPlan(0.3 + hours * random.random() ** 3, _pick(scenarios.MISTAKES, size, random))
    hours_to_fault = 24 * random.expovariate(_FAULTS_PER_NODE_DAY * size)
    if 0.5 < hours_to_fault < hours and any(each.min_nodes <= size for each in scenarios.HARDWARE_FAULTS):
        return RunPlan(hours_to_fault, _pick(scenarios.HARDWARE_FAULTS, size, random), survived=survived)
    if project.partition == "backfill" and random.random() < _BACKFILL_PREEMPTION_CHANCE:
        return RunPlan(hours * random.uniform(0.4, 1), scenarios.PREEMPTED)
    if random.random() < _MISHAP_CHANCE:
        mishap = _pick(scenarios.MISHAPS, size, random)
        return RunPlan(time_limit if mishap is scenarios.TIME_LIMIT else hours * random.uniform(0.4, 1), mishap)
    return RunPlan(hours, survived=survived)


def _pick(weights: Mapping[Scenario, int], size: int, random: Random) -> Scenario:
    fitting = [scenario for scenario in weights if scenario.min_nodes <= size <= scenario.max_nodes]
    return random.choices(fitting, [weights[scenario] for scenario in fitting])[0]
