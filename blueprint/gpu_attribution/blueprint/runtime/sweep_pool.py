"""Diagnoses a sweep's jobs in parallel: in threads, and in several processes once there are enough jobs."""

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

# A process takes a second to start, so fewer jobs than this are diagnosed in this process.
_MIN_JOBS_FOR_PROCESSES = 200
_MAX_PROCESSES = 8

# An attempt with its stored diagnosis, or with the reason why it has none.
PoolResult = tuple[Attempt, StoredResult | str]


class SweepPool:
    def __init__(self, service: Service) -> None:
        self._service = service
        config = service.config
        # Threads only help while they wait for a network.
        backends = (config.loki, config.prometheus, config.engine, config.collectors)
        uses_network = any(backends) or "kueue" in swept_schedulers(config)
        self._parallel = config.sweep.parallel or (8 if uses_network else 1)
        self._collectors = with_breakers(service.pipeline.collectors)
        self._threads = ThreadPoolExecutor(self._parallel, "sweep")

    def diagnose(self, attempts: Iterable[Attempt]) -> Iterator[PoolResult]:
        """Yields each result after it is stored. A StoreError ends the run, since it would hit every job."""
        rest = iter(attempts)
        first = list(islice(rest, _MIN_JOBS_FOR_PROCESSES))
        processes = self._service.config.sweep.processes or min(len(os.sched_getaffinity(0)), _MAX_PROCESSES)
        batches = in_batches(chain(first, rest), max(16, 4 * self._parallel))
        if len(first) < _MIN_JOBS_FOR_PROCESSES or processes == 1:
            return chain.from_iterable(map(self.diagnose_batch, batches))
        return _in_processes(self._service.config, processes, batches)

    def diagnose_batch(self, batch: Sequence[Attempt]) -> list[PoolResult]:
        return list(zip(batch, self._threads.map(self._diagnose_one, batch), strict=True))

    def _diagnose_one(self, attempt: Attempt) -> StoredResult | str:
        try:
            result = self._service.diagnose_swept(attempt, self._collectors)
        except StoreError:
            raise
        except Exception as error:  # one job, or a site's rule that it trips, must not hold up all later ones
            return printable(f"{type(error).__name__}: {error}")
        return StoredResult(result.record, result.is_new)  # without the evidence, which may be large


def in_batches(attempts: Iterator[Attempt], size: int) -> Iterator[list[Attempt]]:
    return iter(lambda: list(islice(attempts, size)), [])


def _in_processes(config: Config, processes: int, batches: Iterator[list[Attempt]]) -> Iterator[PoolResult]:
    running: deque[tuple[list[Attempt], Future[list[PoolResult]]]] = deque()
    # The children are spawned, not forked, because they must not inherit the sweep's lock or its connections.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_child, (config,)) as pool:
        for batch in batches:
            running.append((batch, _submit(pool, batch)))
            if len(running) > 2 * processes:
                yield from _wait_for(*running.popleft())
        while running:
            yield from _wait_for(*running.popleft())


def _wait_for(batch: list[Attempt], results: Future[list[PoolResult]]) -> list[PoolResult]:
    try:
        return results.result()
    except BrokenProcessPool:
        return [(attempt, "a process of the sweep died") for attempt in batch]


def _submit(pool: ProcessPoolExecutor, batch: list[Attempt]) -> Future[list[PoolResult]]:
    try:
        return pool.submit(_diagnose_in_child, batch)
    except BrokenProcessPool as error:
        failed: Future[list[PoolResult]] = Future()
        failed.set_exception(error)
        return failed


# In a child process, this holds its one pool.
_child_pool: list[SweepPool] = []


def _start_child(config: Config) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it, and shuts the pool down
    standard_streams.guard()
    sys.stdout = sys.stderr  # a site's rule may print
    _child_pool.append(SweepPool(Service.of(config)))
    gc.freeze()
    gc.set_threshold(50_000)


def _diagnose_in_child(batch: Sequence[Attempt]) -> list[PoolResult]:
    return _child_pool[0].diagnose_batch(batch)
