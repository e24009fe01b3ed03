"""Lets several checks share what one of them has worked out about a job."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from gpu_attribution.engine.correlate.timeline import Timeline

T = TypeVar("T")


def once_a_job(function: Callable[[Timeline], T]) -> Callable[[Timeline], T]:
    """The result is kept as long as the timeline, so it must not refer to it."""
    known: WeakKeyDictionary[Timeline, T] = WeakKeyDictionary()

    @wraps(function)
    def remembering(job: Timeline) -> T:
        if job not in known:
            known[job] = function(job)
        return known[job]

    return remembering
