"""The month's ordinary jobs: when they are submitted, and how chance ends them."""

import math
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from random import Random

from gpu_attribution.blueprint.demo import job_faults, node_faults
from gpu_attribution.blueprint.demo.clusters import PROJECTS, Project
from gpu_attribution.blueprint.demo.jobs import Scenario
from gpu_attribution.blueprint.demo.node_faults import SURVIVED_FAULTS
from gpu_attribution.blueprint.demo.scripted_jobs import PlannedRun, Submission

DAYS = 30

_FAULTS_PER_NODE_DAY = 0.005
# Shares of jobs.
_MISHAP, _PREEMPTED_IN_BACKFILL, _WITH_ASIDE, _REQUEUED = 0.04, 0.05, 0.015, 0.6
_MOST_ATTEMPTS = 3


def submissions(now: datetime, random: Random) -> Iterator[Submission]:
    hours_ago = range(1, DAYS * 24)
    demand = [_demand(now - timedelta(hours=hours)) for hours in hours_ago]
    for project in PROJECTS:
        for hours in random.choices(hours_ago, demand, k=project.per_month):
            size = random.choice(project.sizes)
            yield Submission((hours + random.random()) / 24, project, size, tuple(_runs(project, size, random)))


def _demand(time: datetime) -> float:
    return (1 if time.weekday() < 5 else 0.4) * (1 if 8 <= time.hour < 20 else 0.35)


def _runs(project: Project, size: int, random: Random) -> Iterator[PlannedRun]:
    limit = math.ceil(random.uniform(*project.hours))
    for _ in range(_MOST_ATTEMPTS):
        run = _run(project, size, limit, random)
        yield run
        interrupted = run.scenario in node_faults.WEAR or run.scenario is job_faults.PREEMPTED
        if not interrupted or random.random() > _REQUEUED:
            return


def _run(project: Project, size: int, limit: int, random: Random) -> PlannedRun:
    hours = limit * random.uniform(0.6, 0.97)
    aside = random.choice(SURVIVED_FAULTS) if random.random() < _WITH_ASIDE and size > 1 else None
    # Mistakes show early; hardware fails in proportion to how much of it runs for how long.
    if random.random() < project.fragility:
        return PlannedRun(0.3 + hours * random.random() ** 3, _pick(job_faults.MISTAKES, size, random))
    lifetime = 24 * random.expovariate(_FAULTS_PER_NODE_DAY * size)
    if 0.5 < lifetime < hours and any(scenario.smallest <= size for scenario in node_faults.WEAR):
        return PlannedRun(lifetime, _pick(node_faults.WEAR, size, random), aside=aside)
    if project.partition == "backfill" and random.random() < _PREEMPTED_IN_BACKFILL:
        return PlannedRun(hours * random.uniform(0.4, 1), job_faults.PREEMPTED)
    if random.random() < _MISHAP:
        mishap = _pick(job_faults.MISHAPS, size, random)
        return PlannedRun(limit if mishap is job_faults.TIME_LIMIT else hours * random.uniform(0.4, 1), mishap)
    return PlannedRun(hours, job_faults.SUCCESS, aside=aside)


def _pick(weights: Mapping[Scenario, int], size: int, random: Random) -> Scenario:
    fitting = [scenario for scenario in weights if scenario.smallest <= size <= scenario.largest]
    return random.choices(fitting, [weights[scenario] for scenario in fitting])[0]
