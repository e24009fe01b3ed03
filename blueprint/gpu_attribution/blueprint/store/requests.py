"""Stores API requests that outlasted their callers' wait, so that they survive a restart."""

import secrets
import time
from typing import Any

from sqlalchemy import delete, insert, select, update

from gpu_attribution.blueprint.core.records import ASKED_BY, DONE, FAILED, PENDING, StoredRequest
from gpu_attribution.blueprint.store.database import Repository
from gpu_attribution.blueprint.store.tables import requests

_RETENTION_SECONDS = 7 * 86400


class Requests(Repository):
    def add(self, lookup: dict[str, Any], asked_by: str | None = None) -> StoredRequest:
        """Adds a pending request, and deletes those that are over a week old."""
        lookup = lookup | {ASKED_BY: asked_by} if asked_by else lookup
        request = StoredRequest(secrets.token_hex(16), int(time.time()), lookup, PENDING, None, None)
        with self._database.writing() as connection:
            connection.execute(delete(requests).where(requests.c.created < request.created - _RETENTION_SECONDS))
            connection.execute(insert(requests), vars(request))
        return request

    def finish(self, request_id: str, diagnosis_id: int | None, error: dict[str, Any] | None) -> None:
        values = {"state": FAILED if error else DONE, "diagnosis_id": diagnosis_id, "error": error}
        self._database.execute(update(requests).where(requests.c.id == request_id), values)

    def get(self, request_id: str) -> StoredRequest | None:
        row = self._database.first(select(requests).where(requests.c.id == request_id))
        return StoredRequest(*row) if row else None

    def pending(self) -> list[StoredRequest]:
        query = select(requests).where(requests.c.state == PENDING).order_by(requests.c.created)
        return [StoredRequest(*row) for row in self._database.rows(query)]
