"""Has the workers answer a request, and tells when they have."""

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

_SECONDS_BETWEEN_LOOKS = 0.1


class WorkerClient:
    def __init__(self, service: Service) -> None:
        self._service, self.queue = service, WorkQueue(service.database)
        self._sweeps = Sweeps(service.database)
        self._awaited: dict[Future[StoredResult], Key] = {}
        self._news = threading.Event()
        threading.Thread(target=self._watch, name="handoff", daemon=True).start()

    def answer(self, attempt: Attempt, result: Future[StoredResult], *, refresh: bool) -> None:
        """Sets `result`, now or later."""
        key = key_of(attempt.workload)
        self._sweeps.unpark(key)
        if stored := self._service.settled(attempt, refresh=refresh):
            result.set_result(StoredResult(stored, is_new=False))
            return
        self.queue.add_asked(attempt, refresh=refresh)
        self._awaited[result] = key
        self._news.set()

    def _watch(self) -> None:
        while self._news.wait():
            self._news.clear()
            while awaited := dict(self._awaited):
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                with contextlib.suppress(StoreError):
                    live = self.queue.unfinished(set(awaited.values()))
                    for result, key in awaited.items():
                        if key not in live:
                            self._conclude(result, key)

    def _conclude(self, result: Future[StoredResult], key: Key) -> None:
        reason, record = self._sweeps.why_parked(key), self._service.diagnoses.current(key)
        del self._awaited[result]
        if record and not reason:
            result.set_result(StoredResult(record, is_new=True))
        else:
            result.set_exception(Parked(f"job {key.job_id} is parked: {reason or 'it left the queue undiagnosed'}"))
