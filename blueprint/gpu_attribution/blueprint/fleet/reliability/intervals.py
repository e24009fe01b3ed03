"""The checkpoint interval that loses least, after Young, and Kokolis et al. (arXiv 2410.21680)."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

from gpu_attribution.blueprint.core.durations import HOUR
from gpu_attribution.blueprint.fleet.reliability import rates
from gpu_attribution.blueprint.fleet.reliability.figures import Assumptions
from gpu_attribution.blueprint.fleet.reliability.rates import Estimate, rounded
from gpu_attribution.blueprint.store.reliability.sums import Measures

USUAL_SIZES = (8, 64, 512, 4096, 16384)


@dataclass(frozen=True, kw_only=True)
class BestInterval:
    gpus: int
    # From infrastructure interruptions alone: a program's mistakes do not grow with its size.
    mttf_hours: Estimate
    interval_minutes: Estimate
    stall_seconds: float
    stall_measured: bool
    # At that interval, queueing aside.
    goodput: float | None


def best_intervals(
    sums: Measures, sizes: Sequence[int], assumptions: Assumptions, *, stall_is_given: bool = False
) -> list[BestInterval]:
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
        for gpus in sizes
        if (mttf := rates.time_between(sums["infrastructure"], sums["gpu_seconds"] / HOUR / gpus))
    ]
