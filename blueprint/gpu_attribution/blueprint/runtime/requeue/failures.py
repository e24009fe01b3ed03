"""Tells a job that keeps failing the same way from one that is getting somewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from gpu_attribution.engine import Diagnosis

TIME_LIMIT = "scheduler.time_limit"


@dataclass(frozen=True, kw_only=True)
class Failure:
    cause: str
    seconds: float = 0
    first_step: int | None = None
    last_step: int | None = None
    checkpoints: int = 0

    @classmethod
    def of(cls, diagnosis: Diagnosis) -> Self:
        start, end, pace = diagnosis.workload.start, diagnosis.workload.end, diagnosis.performance
        return cls(
            cause=diagnosis.cause,
            seconds=(end - start).total_seconds() if start and end else 0,
            first_step=pace.first_step if pace else None,
            last_step=pace.last_step if pace else None,
            checkpoints=diagnosis.training.checkpoints if diagnosis.training else 0,
        )


def identical(failures: Sequence[Failure], long_run: timedelta) -> int:
    """How many failures since the last progress have the latest one's cause.

    The node is no part of it: a fault that follows a job from node to node is what a requeue does not cure.
    """
    since = max(
        index for index, each in enumerate(failures) if not index or _advanced(each, failures[:index], long_run)
    )
    return sum(each.cause == failures[-1].cause for each in failures[since:])


def _advanced(failure: Failure, earlier: Sequence[Failure], long_run: timedelta) -> bool:
    stepped = [each for each in earlier if each.last_step is not None]
    if failure.last_step is None:
        # Any job that hangs runs until its time limit.
        ran_long = failure.seconds >= long_run.total_seconds() and failure.cause != TIME_LIMIT
        return failure.checkpoints > 0 or (ran_long and not stepped)
    if all(failure.last_step > (each.last_step or 0) for each in stepped):
        return True
    # Short of the furthest step, a checkpoint counts only in a job that resumes from them.
    return failure.checkpoints > 0 and all((failure.first_step or 0) > (each.first_step or 0) for each in stepped)
