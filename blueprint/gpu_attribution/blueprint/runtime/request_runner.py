"""Answers the API's requests for diagnoses in the background: on threads here, or through the workers."""

import logging
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.core.records import StoredRequest
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.runtime.service import Service, StoredResult
from gpu_attribution.blueprint.store.requests import Requests

if TYPE_CHECKING:
    from gpu_attribution.blueprint.runtime.worker import WorkerClient

_UPKEEP_INTERVAL_SECONDS = 5
_DELIVERY_RETRY_SECONDS = 30
# A request that is still pending after this long may belong to another instance that has died.
_ABANDONED_AFTER_SECONDS = 900

log = logging.getLogger(__name__)


class RequestRunner:
    """Diagnoses each job once, however many callers ask for it at the same time.

    `describe_error` turns a failure into the problem that is stored with the request, for its caller to fetch.
    """

    def __init__(self, service: Service, describe_error: Callable[[BaseException], dict[str, Any]]) -> None:
        self._service, self._settings, self._describe_error = service, service.config.server, describe_error
        self._requests = Requests(service.database)
        self.workers: WorkerClient | None = None
        if service.config.workers.enabled:
            from gpu_attribution.blueprint.runtime import worker  # the queue's library is slow to import

            self.workers = worker.WorkerClient(service)
        self._pool = ThreadPoolExecutor(self._settings.parallel, "diagnose")
        self._running: dict[str, Future[StoredResult]] = {}
        self._tracked_ids: set[str] = set()
        self._lock = threading.Lock()
        self._wake_upkeep, self._stopped = threading.Event(), False

    def start(self) -> None:
        self._resume_pending(time.time())
        threading.Thread(target=self._run_upkeep, name="upkeep", daemon=True).start()

    def stop(self) -> None:
        """Requests that have not begun stay pending, for the next start."""
        self._stopped = True
        self._wake_upkeep.set()
        self._pool.shutdown(cancel_futures=True)

    @property
    def is_full(self) -> bool:
        return len(self._running) >= self._settings.parallel + self._settings.max_waiting

    def submit(self, lookup: Lookup) -> Future[StoredResult]:
        key = lookup.model_dump_json()
        with self._lock:
            result = self._running.get(key)
            if result is None:
                result = self._running[key] = Future()
                result.add_done_callback(partial(self._forget, key))
                self._pool.submit(self._diagnose, lookup, result)
        return result

    def track(self, lookup: Lookup, result: Future[StoredResult], asked_by: str | None) -> StoredRequest:
        """Stores a request that its caller has stopped waiting for. Each caller gets a request of their own."""
        request = self._requests.add(lookup.model_dump(mode="json", exclude_defaults=True), asked_by)
        self._track(request.id, result)
        return request

    def find(self, request_id: str, caller: Caller) -> StoredRequest | None:
        """None if there is no such request, and equally if it is another user's."""
        request = self._requests.get(request_id) if re.fullmatch("[0-9a-f]{32}", request_id) else None
        return request if request and (caller.is_operator or request.asked_by == caller.name) else None

    def _diagnose(self, lookup: Lookup, result: Future[StoredResult]) -> None:
        try:
            attempt = self._service.pipeline.find(lookup)
            if self.workers:
                self.workers.diagnose(attempt, result, refresh=lookup.refresh)
            else:
                stored = self._service.diagnose(attempt, refresh=lookup.refresh)
                # The evidence is left out of the result, because it may be large.
                result.set_result(StoredResult(stored.record, stored.is_new))
        except Exception as error:
            result.set_exception(error)

    def _forget(self, key: str, _: Future[StoredResult]) -> None:
        with self._lock:
            del self._running[key]
        self._wake_upkeep.set()

    def _track(self, request_id: str, result: Future[StoredResult]) -> None:
        self._tracked_ids.add(request_id)
        result.add_done_callback(partial(self._store_outcome, request_id))

    def _store_outcome(self, request_id: str, result: Future[StoredResult]) -> None:
        diagnosis_id = problem = None
        if error := result.exception():
            problem = self._describe_error(error)
            is_unexpected = problem["status"] == 500
            log.warning("request %s failed: %s", request_id, error, exc_info=error if is_unexpected else None)
        else:
            diagnosis_id = result.result().record.id
        try:
            self._requests.finish(request_id, diagnosis_id, problem)
        except StoreError as failure:
            log.warning("request %s stays pending, and is taken up again: %s", request_id, failure)
        self._tracked_ids.discard(request_id)

    def _resume_pending(self, created_before: float) -> None:
        tracked = set(self._tracked_ids)
        for request in self._requests.pending():
            if request.created <= created_before and request.id not in tracked:
                self._track(request.id, self.submit(Lookup(**request.lookup_fields)))

    def _run_upkeep(self) -> None:
        """Takes over abandoned requests, and delivers new diagnoses to the outputs and webhooks."""
        failed_at = -float("inf")
        while not self._stopped:
            self._wake_upkeep.clear()
            try:
                self._resume_pending(time.time() - _ABANDONED_AFTER_SECONDS)
                if time.monotonic() - failed_at > _DELIVERY_RETRY_SECONDS:
                    failed_outputs = self._service.deliver()
                    if failed_outputs:
                        failed_at = time.monotonic()
            except (StoreError, RuntimeError) as error:  # RuntimeError means that the pool was shut down meanwhile
                log.warning("%s", error)
            self._wake_upkeep.wait(_UPKEEP_INTERVAL_SECONDS)
