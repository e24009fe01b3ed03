"""Works through a sweep's jobs: in threads, and on every core once there are enough of them."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice

from gpu_attribution.blueprint.collectors.runner import with_breakers
from gpu_attribution.blueprint.core import standard_streams
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.runtime.service import Service, StoredResult
from gpu_attribution.blueprint.schedulers.routing import swept_schedulers
from gpu_attribution.engine.text.wording import printable

# A process takes a second to start.
_WORTH_PROCESSES = 200
_MOST_PROCESSES = 8

# The answer, or why there is none.
Result = tuple[Attempt, StoredResult | str]


class SweepPool:
    def __init__(self, service: Service) -> None:
        self._service = service
        config = service.config
        # Threads only help while they wait for a network.
        waits = (
            config.loki
            or config.prometheus
            or config.engine
            or config.collectors
            or "kueue" in swept_schedulers(config)
        )
        self._parallel = config.sweep.parallel or (8 if waits else 1)
        self._collectors = with_breakers(service.pipeline.collectors)
        self._threads = ThreadPoolExecutor(self._parallel, "sweep")

    def diagnose(self, attempts: Iterable[Attempt]) -> Iterator[Result]:
        """Each is stored before it is given back. Raises StoreError, as then no other job will fare better."""
        rest = iter(attempts)
        first = list(islice(rest, _WORTH_PROCESSES))
        processes = self._service.config.sweep.processes or min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
        batches = in_batches(chain(first, rest), max(16, 4 * self._parallel))
        if len(first) < _WORTH_PROCESSES or processes == 1:
            return chain.from_iterable(map(self.here, batches))
        return _in_processes(self._service.config, processes, batches)

    def here(self, batch: Sequence[Attempt]) -> list[Result]:
        return list(zip(batch, self._threads.map(self._one, batch), strict=True))

    def _one(self, attempt: Attempt) -> StoredResult | str:
        try:
            answer = self._service.sweep(attempt, self._collectors)
        except StoreError:
            raise
        except Exception as error:  # one job, or a site's rule that it trips, must not hold up all later ones
            return printable(f"{type(error).__name__}: {error}")
        return StoredResult(answer.record, answer.is_new)


def in_batches(attempts: Iterator[Attempt], size: int) -> Iterator[list[Attempt]]:
    return iter(lambda: list(islice(attempts, size)), [])


def _in_processes(config: Config, processes: int, batches: Iterator[list[Attempt]]) -> Iterator[Result]:
    under_way: deque[tuple[list[Attempt], Future[list[Result]]]] = deque()
    # Not forked: a child must hold neither the sweep's lock nor its connections.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start, (config,)) as pool:
        for batch in chain(batches, [[]]):
            if batch:
                under_way.append((batch, _submitted(pool, batch)))
            while len(under_way) > (2 * processes if batch else 0):
                asked, results = under_way.popleft()
                try:
                    yield from results.result()
                except BrokenProcessPool:
                    yield from ((attempt, "a process of the sweep died") for attempt in asked)


def _submitted(pool: ProcessPoolExecutor, batch: list[Attempt]) -> Future[list[Result]]:
    try:
        return pool.submit(_work, batch)
    except BrokenProcessPool as error:
        failed: Future[list[Result]] = Future()
        failed.set_exception(error)
        return failed


_own: list[SweepPool] = []


def _start(config: Config) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent winds down in order
    standard_streams.guard()
    sys.stdout = sys.stderr  # a site's rule may print
    _own.append(SweepPool(Service.of(config)))
    gc.freeze()
    gc.set_threshold(50_000)


def _work(batch: Sequence[Attempt]) -> list[Result]:
    return _own[0].here(batch)
