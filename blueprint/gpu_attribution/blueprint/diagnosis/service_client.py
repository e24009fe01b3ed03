"""Calls another Attribution service: for the remote engine, the requeue hook and `diagnose --server`."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar, cast

import httpx
from pydantic import ValidationError

from gpu_attribution.blueprint.core.backend import HttpBackend
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.errors import first_problem
from gpu_attribution.blueprint.core.records import adapter_for
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.engine.text.wording import shorten

T = TypeVar("T")
Body = dict[str, Any]

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.5
_MAX_WAIT_SECONDS = 20
_TRANSIENT_STATUSES = (429, 502, 503, 504)


@dataclass(frozen=True)
class _RequestError:
    """Why a request that was pending has failed."""

    status: int
    detail: str


class ServiceClient:
    def __init__(self, server: HttpBackend) -> None:
        self.server = server
        timeout = httpx.Timeout(server.timeout, connect=min(_CONNECT_SECONDS, server.timeout))
        self._http = httpx.Client(base_url=server.url, verify=server.tls(), timeout=timeout)

    def diagnose_job(self, lookup: Mapping[str, Any]) -> Body:
        """Has the service diagnose a job from what it can read itself, and waits for as long as that takes."""
        wait = min(_MAX_WAIT_SECONDS, self.server.timeout / 2)
        body = self.call("POST", "/v1/diagnoses", json=lookup, params={"wait": wait})
        while body.get("state") == "pending":
            time.sleep(_POLL_SECONDS)
            body = self.call("GET", f"/v1/requests/{body.get('id')}")
        if body.get("state") == "failed":
            error = self.parse(_RequestError, body.get("error"))
            raise self.error_for(error.status, error.detail)
        return body.get("diagnosis") or body

    def upload(self, path: str, items: Sequence[EvidenceItem], manifest: Body, query: Body | None = None) -> Body:
        """Posts the items' contents, and `manifest` with their headers added as `observations`."""
        manifest = manifest | {"observations": [item.header.model_dump(exclude_defaults=True) for item in items]}
        parts: list[Any] = [("manifest", (None, json.dumps(manifest, default=datetime.isoformat), "application/json"))]
        parts += [("stream", (None, item.content.again(), "application/octet-stream")) for item in items]
        return self.call("POST", path, params=query, files=parts)

    def call(self, method: str, path: str, **options: Any) -> Body:
        try:
            response = self._http.request(method, path, headers=self.server.headers(), **options)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cut_off = "files" in options and isinstance(error, (httpx.WriteError, httpx.ReadError))
            hint = "; the files may be too large for the service, or for a proxy in front of it" if cut_off else ""
            raise BackendError(f"{self.server.url}: {error or type(error).__name__}{hint}", transient=True) from error
        try:
            body = response.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            problem = f"answered {response.status_code}, but not with JSON from Attribution; check that address"
            raise BackendError(f"{self.server.url} {problem}", transient=response.status_code in _TRANSIENT_STATUSES)
        if not response.is_success:
            raise self.error_for(response.status_code, str(body.get("detail") or response.text))
        return body

    def parse(self, kind: type[T], body: object) -> T:
        try:
            return cast(T, adapter_for(cast(type, kind)).validate_python(body))
        except ValidationError as error:
            problem = f"gave an answer that is not understood: {first_problem(error)}"
            raise BackendError(f"{self.server.url} {problem}") from error

    def error_for(self, status: int, detail: str) -> Exception:
        message = f"{self.server.url} answered {status}: {shorten(detail, 2000)}"
        return BackendError(message, transient=status in _TRANSIENT_STATUSES)
