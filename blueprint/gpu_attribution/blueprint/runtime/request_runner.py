"""Answers requests in the background, here or through the workers, each once however many ask at the same time."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from fastapi import HTTPException

from gpu_attribution.api.problems import problem_of
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.core.records import StoredRequest
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.runtime.service import Service, StoredResult
from gpu_attribution.blueprint.store.requests import Requests

if TYPE_CHECKING:
    from gpu_attribution.blueprint.runtime.worker_client import WorkerClient

_SECONDS_BETWEEN_ROUNDS = 5
# After this long, a request that is still pending may be that of another instance, which has died.
_ABANDONED_AFTER = 900

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.config.server
        self.requests = Requests(service.database)
        self.handoff: WorkerClient | None = None
        if service.config.workers.enabled:
            from gpu_attribution.blueprint.runtime import worker_client

            self.handoff = worker_client.WorkerClient(service)
        self._pool = ThreadPoolExecutor(self._settings.parallel, "diagnose")
        self._under_way: dict[str, Future[StoredResult]] = {}
        self._followed: set[str] = set()
        self._lock = threading.Lock()
        self._news, self._stopped = threading.Event(), False

    def start(self) -> None:
        self._resume(time.time())
        threading.Thread(target=self._keep_up, name="upkeep", daemon=True).start()

    def stop(self) -> None:
        """Requests that have not begun stay pending, for the next start."""
        self._stopped = True
        self._news.set()
        self._pool.shutdown(cancel_futures=True)

    def submit(self, lookup: Lookup) -> Future[StoredResult]:
        if len(self._under_way) >= self._settings.parallel + self._settings.max_waiting:
            raise HTTPException(429, "too many jobs are waiting (server.max_waiting)", {"Retry-After": "30"})
        return self._submit(lookup)

    def follow(self, lookup: Lookup, result: Future[StoredResult], asked_by: str | None) -> StoredRequest:
        """For a caller who has stopped waiting. Callers who share the work each have a request of their own."""
        request = self.requests.add(lookup.model_dump(mode="json", exclude_defaults=True), asked_by)
        self._follow(request.id, result)
        return request

    def _submit(self, lookup: Lookup) -> Future[StoredResult]:
        key = lookup.model_dump_json()
        with self._lock:
            if (result := self._under_way.get(key)) is None:
                result = self._under_way[key] = Future()
                result.add_done_callback(partial(self._forget, key))
                self._pool.submit(self._answer, lookup, result)
        return result

    def _answer(self, lookup: Lookup, result: Future[StoredResult]) -> None:
        try:
            attempt = self._service.pipeline.find(lookup)
            if self.handoff:
                self.handoff.answer(attempt, result, refresh=lookup.refresh)
            else:
                answer = self._service.answer(attempt, refresh=lookup.refresh)
                result.set_result(
                    StoredResult(answer.record, answer.is_new)
                )  # without the evidence, which may be large
        except Exception as error:
            result.set_exception(error)

    def _forget(self, key: str, _: Future[StoredResult]) -> None:
        with self._lock:
            del self._under_way[key]
        self._news.set()

    def _follow(self, request_id: str, result: Future[StoredResult]) -> None:
        self._followed.add(request_id)
        result.add_done_callback(partial(self._finish, request_id))

    def _finish(self, request_id: str, result: Future[StoredResult]) -> None:
        error = result.exception()
        problem = problem_of(error) if error else None
        if problem:
            log.warning("request %s failed: %s", request_id, error, exc_info=error if problem.status == 500 else None)
        try:
            self.requests.finish(
                request_id, None if error else result.result().record.id, problem.model_dump() if problem else None
            )
        except StoreError as failure:
            log.warning("request %s stays pending, and is taken up again: %s", request_id, failure)
        self._followed.discard(request_id)

    def _resume(self, made_before: float) -> None:
        followed = set(self._followed)
        for request in self.requests.pending():
            if request.created <= made_before and request.id not in followed:
                self._follow(request.id, self._submit(Lookup(**request.lookup_fields)))

    def _keep_up(self) -> None:
        failed_at = -float("inf")
        while not self._stopped:
            self._news.clear()
            try:
                self._resume(time.time() - _ABANDONED_AFTER)
                if time.monotonic() - failed_at > 6 * _SECONDS_BETWEEN_ROUNDS and self._service.deliver():
                    failed_at = time.monotonic()
            except (StoreError, RuntimeError) as error:  # the latter if the pool has been shut down meanwhile
                log.warning("%s", error)
            self._news.wait(_SECONDS_BETWEEN_ROUNDS)
