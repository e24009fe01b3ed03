"""Diagnoses jobs in the background, each once however many ask at the same time."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from fastapi import HTTPException

from gpu_attribution.api.metrics import Metrics
from gpu_attribution.api.problems import problem_of
from gpu_attribution.blueprint.errors import StoreError
from gpu_attribution.blueprint.lookup import Lookup
from gpu_attribution.blueprint.service import Answer, Service
from gpu_attribution.blueprint.store.requests import Requests, StoredRequest

_SECONDS_BETWEEN_DELIVERIES = 30

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service, self._metrics = service, metrics
        self._settings = service.config.server
        self.requests = Requests(service.database)
        self._pool = ThreadPoolExecutor(self._settings.parallel, "diagnose")
        self._under_way: dict[str, Future[Answer]] = {}
        self._lock = threading.Lock()
        self._news, self._stopped = threading.Event(), False

    def start(self) -> None:
        for request in self.requests.pending():
            self._submit(Lookup(**request.lookup)).add_done_callback(partial(self._finish, request.id))
        if self._service.outputs:
            threading.Thread(target=self._deliver, name="outputs", daemon=True).start()

    def stop(self) -> None:
        """Requests that have not begun stay pending, for the next start."""
        self._stopped = True
        self._news.set()
        self._pool.shutdown(cancel_futures=True)

    def submit(self, lookup: Lookup) -> Future[Answer]:
        if len(self._under_way) >= self._settings.parallel + self._settings.max_waiting:
            raise HTTPException(429, "too many jobs are waiting (server.max_waiting)", {"Retry-After": "30"})
        return self._submit(lookup)

    def follow(self, lookup: Lookup, result: Future[Answer]) -> StoredRequest:
        """For a caller who has stopped waiting."""
        request = self.requests.add(lookup.model_dump(mode="json", exclude_defaults=True))
        result.add_done_callback(partial(self._finish, request.id))
        return request

    def _submit(self, lookup: Lookup) -> Future[Answer]:
        key = lookup.model_dump_json()
        with self._lock:
            if key not in self._under_way:
                self._under_way[key] = self._pool.submit(self._answer, key, lookup)
            return self._under_way[key]

    def _answer(self, key: str, lookup: Lookup) -> Answer:
        began = time.monotonic()
        try:
            answer = self._service.answer(self._service.pipeline.find(lookup), refresh=lookup.refresh)
        finally:
            with self._lock:
                del self._under_way[key]
        self._metrics.observe(answer, time.monotonic() - began)
        self._news.set()
        return Answer(answer.record, answer.is_new)  # without the evidence, which may be large

    def _finish(self, request_id: str, result: Future[Answer]) -> None:
        if result.cancelled():
            return
        if error := result.exception():
            problem = problem_of(error)
            log.warning("request %s failed: %s", request_id, error, exc_info=error if problem.status == 500 else None)
            self.requests.finish(request_id, None, problem.model_dump())
        else:
            self.requests.finish(request_id, result.result().record.id, None)

    def _deliver(self) -> None:
        while not self._stopped:
            self._news.clear()
            try:
                self._service.deliver()
            except StoreError as error:
                log.warning("%s", error)
            self._news.wait(_SECONDS_BETWEEN_DELIVERIES)
