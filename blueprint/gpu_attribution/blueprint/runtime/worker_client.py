"""Queues a request for the workers, and waits until one of them has stored its diagnosis."""

import contextlib
import threading
import time
from concurrent.futures import Future

from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.errors import Parked, StoreError
from gpu_attribution.blueprint.core.records import Key, key_of
from gpu_attribution.blueprint.runtime.service import Service, StoredResult
from gpu_attribution.blueprint.store.queue import WorkQueue
from gpu_attribution.blueprint.store.sweeps import Sweeps

_POLL_SECONDS = 0.1


class WorkerClient:
    def __init__(self, service: Service) -> None:
        self._service, self.queue = service, WorkQueue(service.database)
        self._sweeps = Sweeps(service.database)
        self._awaited: dict[Future[StoredResult], Key] = {}
        self._has_work = threading.Event()
        threading.Thread(target=self._watch, name="worker-client", daemon=True).start()

    def diagnose(self, attempt: Attempt, result: Future[StoredResult], *, refresh: bool) -> None:
        """Sets `result` at once if a final diagnosis is stored, and otherwise when a worker has finished."""
        key = key_of(attempt.workload)
        self._sweeps.unpark(key)
        if stored := self._service.find_final(attempt, refresh=refresh):
            result.set_result(StoredResult(stored, is_new=False))
            return
        self.queue.add_asked(attempt, refresh=refresh)
        self._awaited[result] = key
        self._has_work.set()

    def _watch(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            while awaited := dict(self._awaited):
                time.sleep(_POLL_SECONDS)
                with contextlib.suppress(StoreError):
                    unfinished = self.queue.unfinished(set(awaited.values()))
                    for result, key in awaited.items():
                        if key not in unfinished:
                            self._finish(result, key)

    def _finish(self, result: Future[StoredResult], key: Key) -> None:
        reason, record = self._sweeps.why_parked(key), self._service.diagnoses.current(key)
        del self._awaited[result]
        if record and not reason:
            result.set_result(StoredResult(record, is_new=True))
        else:
            result.set_exception(Parked(f"job {key.job_id} is parked: {reason or 'it left the queue undiagnosed'}"))
