"""Turns the daily sums of some jobs into interruption rates, goodput and the best checkpoint interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from typing import Literal

from gpu_attribution.blueprint.core.periods import DAY, HOUR
from gpu_attribution.blueprint.fleet.reliability import rates
from gpu_attribution.blueprint.fleet.reliability.rates import Estimate, rounded, share
from gpu_attribution.blueprint.store.fleet_tables import LAST_SECONDS
from gpu_attribution.blueprint.store.reliability.ledger import Measures

# The exposure that the published rates are stated for.
DAY_OF_8000_GPUS = 8000 * DAY

_DEFAULT_JOB_GPUS = (8, 64, 512, 4096, 16384)

Change = Literal["better", "worse", "within_chance"]


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """The values assumed for jobs whose logs do not show their own."""

    checkpoint_interval_seconds: float
    checkpoint_stall_seconds: float
    restart_seconds: float

    def assumed_loss(self, sums: Measures) -> float:
        """The GPU-seconds lost: a restart and half an interval for each attempt, or all of a shorter attempt."""
        seconds = self.restart_seconds + self.checkpoint_interval_seconds / 2
        points = [(0, 0), *((each, sums[f"last_{each}"]) for each in LAST_SECONDS)]
        (left, low), (right, high) = next(pair for pair in pairwise(points) if seconds <= pair[1][0])
        return low + (high - low) * (seconds - left) / (right - left)


@dataclass(frozen=True, kw_only=True)
class Unproductive:
    """The GPU-hours that did no useful work."""

    # The start-up of attempts that were cut short, and their work since the last checkpoint.
    lost: float
    startup: float
    checkpoints: float
    recoveries: float
    # The part of all four that rests on the assumptions.
    assumed: float


@dataclass(frozen=True, kw_only=True)
class Figures:
    jobs: int
    gpu_hours: float
    interruptions: int
    # The interruptions that hardware or system software caused, and those of unknown cause.
    infrastructure_interruptions: int
    unknown_interruptions: int
    unknown_share: float | None
    recovered: int
    mtbi_job_hours: Estimate | None
    mtbi_node_days: Estimate | None
    mtbi_gpu_hours: Estimate | None
    per_day_per_8000_gpus: Estimate | None
    infrastructure_per_day_per_8000_gpus: Estimate | None
    goodput: float | None
    # The share of GPU-hours that ran in attempts whose logs date their checkpoints.
    measured_share: float | None
    unproductive: Unproductive


def compute_figures(sums: Measures, assumptions: Assumptions) -> Figures:
    count, gpu_seconds = sums["interruptions"], sums["gpu_seconds"]
    assumed_loss = assumptions.assumed_loss(sums)
    working = max(0, gpu_seconds - sums["lost"] - assumed_loss - sums["startup"] - sums["recovering"])
    stall, interval = assumptions.checkpoint_stall_seconds, assumptions.checkpoint_interval_seconds
    assumed_saving = working * (1 - sums["timed"] / gpu_seconds) * stall / (interval + stall) if gpu_seconds else 0
    return Figures(
        jobs=sums["jobs"],
        gpu_hours=to_hours(gpu_seconds),
        interruptions=count,
        infrastructure_interruptions=sums["infrastructure"],
        unknown_interruptions=sums["unknown"],
        unknown_share=share(sums["unknown"], count),
        recovered=sums["recovered"],
        mtbi_job_hours=rates.time_between(count, sums["job_seconds"] / HOUR),
        mtbi_node_days=rates.time_between(count, sums["node_seconds"] / DAY),
        mtbi_gpu_hours=rates.time_between(count, gpu_seconds / HOUR),
        per_day_per_8000_gpus=rates.rate(count, gpu_seconds / DAY_OF_8000_GPUS),
        infrastructure_per_day_per_8000_gpus=rates.rate(sums["infrastructure"], gpu_seconds / DAY_OF_8000_GPUS),
        goodput=share(max(0, working - sums["saving"] - assumed_saving), gpu_seconds),
        measured_share=share(sums["measured"], gpu_seconds),
        unproductive=Unproductive(
            lost=to_hours(sums["lost"] + assumed_loss),
            startup=to_hours(sums["startup"]),
            checkpoints=to_hours(sums["saving"] + assumed_saving),
            recoveries=to_hours(sums["recovering"]),
            assumed=to_hours(assumed_loss + assumed_saving),
        ),
    )


def compare_rates(before: Measures, now: Measures) -> Change | None:
    """Says how the rate of interruptions changed. Returns None unless jobs ran in both periods."""
    unit = "gpu_seconds" if now["gpu_seconds"] else "job_seconds"
    if not (before[unit] > 0 and now[unit] > 0):
        return None
    if not rates.rates_differ(now["interruptions"], now[unit], before["interruptions"], before[unit]):
        return "within_chance"
    return "worse" if now["interruptions"] / now[unit] > before["interruptions"] / before[unit] else "better"


def to_hours(seconds: float) -> float:
    return round(seconds / HOUR, 2) if seconds >= HOUR else rounded(seconds / HOUR)


@dataclass(frozen=True, kw_only=True)
class BestInterval:
    gpus: int
    # This counts only infrastructure interruptions, since a program's own mistakes do not grow with its size.
    mttf_hours: Estimate
    interval_minutes: Estimate
    stall_seconds: float
    stall_measured: bool
    # The goodput at that interval, without time in the queue.
    goodput: float | None


def best_intervals(
    sums: Measures, sizes: Sequence[int], assumptions: Assumptions, *, stall_is_given: bool = False
) -> list[BestInterval]:
    """The checkpoint interval that loses least, for each job size, after Young and Kokolis (arXiv 2410.21680)."""
    measured = not stall_is_given and sums["saves"] > 0 and sums["saving"] > 0
    stall = sums["saving"] / sums["saves"] if measured else assumptions.checkpoint_stall_seconds

    def minutes(mttf_hours: float) -> float:
        return rounded(sqrt(2 * stall * mttf_hours * HOUR) / 60)

    def goodput(mttf_hours: float) -> float:
        interval = 60 * minutes(mttf_hours)
        kept = 1 - (assumptions.restart_seconds + interval / 2) / (mttf_hours * HOUR)
        return rounded(max(0, kept) / (1 + (stall and stall / interval)))

    return [
        BestInterval(
            gpus=gpus,
            mttf_hours=mttf,
            interval_minutes=Estimate(
                mttf.value and minutes(mttf.value), minutes(mttf.low), mttf.high and minutes(mttf.high)
            ),
            stall_seconds=rounded(stall),
            stall_measured=measured,
            goodput=mttf.value and goodput(mttf.value),
        )
        for gpus in sizes or _DEFAULT_JOB_GPUS
        if (mttf := rates.time_between(sums["infrastructure"], sums["gpu_seconds"] / HOUR / gpus))
    ]
