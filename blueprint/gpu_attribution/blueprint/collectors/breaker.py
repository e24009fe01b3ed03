"""Spares a sweep from waiting out a dead backend's timeout for every job."""

import time
from collections.abc import Iterator

from gpu_attribution.blueprint.collectors.runner import Collectors
from gpu_attribution.blueprint.core.connectors import BackendError, Collector, Request
from gpu_attribution.engine import Coverage, Observation

_FAILURES_IN_A_ROW = 3
_REST_SECONDS = 60


class CircuitBreaker:
    """After a few failures in a row, gives the last error at once for a while. Those jobs are retried like any."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._failures = 0
        self._error = ""
        self._rests_until = 0.0
        # Calls that have not come back, by their deadline.
        self._open: dict[object, float] = {}

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        now = time.monotonic()
        if sum(deadline < now for deadline in list(self._open.values())) >= _FAILURES_IN_A_ROW:
            raise BackendError("not asked, as earlier calls are still stuck")
        if now < self._rests_until:
            raise BackendError(self._error)
        error, gave, call = None, False, object()
        self._open[call] = request.deadline
        try:
            for item in self._collector.collect(request):
                gave = gave or isinstance(item, Observation)
                if isinstance(item, Coverage) and item.status == "error" and item.source is None:
                    error = item.error
                yield item
        except (BackendError, OSError) as failure:
            error = str(failure)
            raise
        finally:
            del self._open[call]
            self._failures = self._failures + 1 if error and not gave else 0
            if error and self._failures >= _FAILURES_IN_A_ROW:
                self._error, self._rests_until = error, time.monotonic() + _REST_SECONDS


def with_breakers(collectors: Collectors) -> Collectors:
    """But not for job logs: one user's dead mount, or one node's kubelet, says nothing of the next job's."""
    return {
        name: (collector if name in ("job_files", "pod_logs") else CircuitBreaker(collector), patience)
        for name, (collector, patience) in collectors.items()
    }
