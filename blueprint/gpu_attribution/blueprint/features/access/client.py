"""The client of `diagnose --server`, which uploads the files that the service cannot read."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import httpx
import platformdirs
from pydantic import TypeAdapter, ValidationError

from gpu_attribution.blueprint.core.backend import HttpBackend
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.errors import first_problem
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.features.access.uploads import Whereabouts
from gpu_attribution.blueprint.features.advice.current import CurrentAdvice
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import shorten

T = TypeVar("T")

_TIMEOUT = httpx.Timeout(1800, connect=10)
_POLL_SECONDS = 2
_STATUS_FIELDS = ("id", "created_at", "provisional", "provisional_reason", "supersedes", "correction", "engine_verdict")
_TOKEN_HINT = "put your token in $ATTRIBUTION_TOKEN, or in {}; an operator makes one with `attribution token create`"


def token_path() -> Path:
    named = os.environ.get("ATTRIBUTION_TOKEN_FILE")
    return Path(named) if named else platformdirs.user_config_path("gpu-attribution") / "token"


def read_token() -> str | None:
    """The token from the environment or a private file. Other users could read an argument."""
    if token := os.environ.get("ATTRIBUTION_TOKEN", "").strip():
        return token
    path = token_path()
    try:
        if path.stat().st_mode & 0o044 and path.is_file():
            raise InputError(f"other users can read the token in {path}; run `chmod 600` on it")
        return path.read_text("utf-8-sig", "replace").strip() or None
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.environ.get("ATTRIBUTION_TOKEN_FILE"):
            return None
        raise InputError(f"cannot read the token in {path}: {error.strerror}") from error


class ServiceClient:
    """`diagnose` and `supply` return the diagnosis and its status fields, such as its URL."""

    def __init__(self, url: str, token: str | None) -> None:
        try:
            backend = HttpBackend.model_validate({"url": url, "token": token})
        except ValidationError as error:
            raise WrongCall(first_problem(error).replace("url", "--server", 1)) from error
        self.url = backend.url
        self._http = httpx.Client(base_url=self.url, headers=backend.headers(), verify=backend.tls(), timeout=_TIMEOUT)

    def whereabouts(self, lookup: Lookup) -> Whereabouts:
        return self._parse(Whereabouts, self._call("GET", "/v1/whereabouts", params=_job_query(lookup)))

    def diagnose(self, lookup: Lookup) -> tuple[Diagnosis, dict[str, Any]]:
        """Has the service diagnose the job from what it can read itself."""
        body = self._call("POST", "/v1/diagnoses", json=lookup.model_dump(mode="json", exclude_defaults=True))
        while body.get("state") == "pending":
            time.sleep(_POLL_SECONDS)
            body = self._call("GET", f"/v1/requests/{body.get('id')}")
        if body.get("state") == "failed":
            raise self._error_for(body["error"]["status"], body["error"]["detail"])
        return self._parse_diagnosis(body.get("diagnosis", body))

    def supply(
        self, lookup: Lookup, items: Sequence[EvidenceItem], *, replace: bool
    ) -> tuple[Diagnosis, dict[str, Any]]:
        """Has the job diagnosed with these files. `replace` drops earlier uploads."""
        manifest = {"observations": [item.header.model_dump(exclude_defaults=True) for item in items]}
        parts: list[Any] = [("manifest", (None, json.dumps(manifest), "application/json"))]
        parts += [("stream", (None, item.content.again(), "application/octet-stream")) for item in items]
        query = _job_query(lookup) | {"replace": replace}
        return self._parse_diagnosis(self._call("POST", "/v1/supplies", params=query, files=parts))

    def _parse_diagnosis(self, body: dict[str, Any]) -> tuple[Diagnosis, dict[str, Any]]:
        status = {name: body.get(name) for name in _STATUS_FIELDS}
        status["current_advice"] = self._parse(list[CurrentAdvice], body.get("current_advice", []))
        return self._parse(Diagnosis, body), status | {"url": f"{self.url}/diagnoses/{status['id']}"}

    def _call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        try:
            response = self._http.request(method, path, **options)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cut_off = "files" in options and isinstance(error, (httpx.WriteError, httpx.ReadError))
            hint = "; the files may be too large for the service, or for a proxy in front of it" if cut_off else ""
            raise BackendError(f"{self.url}: {error or type(error).__name__}{hint}") from error
        try:
            body = response.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise BackendError(
                f"{self.url} answered {response.status_code}, but not with JSON from Attribution; check --server"
            )
        if not response.is_success:
            raise self._error_for(response.status_code, str(body.get("detail")))
        return body

    def _error_for(self, status: int, detail: str) -> Exception:
        if status == httpx.codes.UNAUTHORIZED:
            problem = detail if "authorization" in self._http.headers else "it needs a token"
            return BackendError(f"{self.url}: {problem}; {_TOKEN_HINT.format(token_path())}")
        if status in (httpx.codes.NOT_FOUND, httpx.codes.UNPROCESSABLE_ENTITY) and detail != "Not Found":
            return WrongCall(shorten(detail, 2000))
        return BackendError(f"{self.url} answered {status}: {shorten(detail, 2000)}")

    def _parse(self, kind: type[T], body: object) -> T:
        try:
            return TypeAdapter(kind).validate_python(body)
        except ValidationError as error:
            raise BackendError(f"{self.url} gave an answer that is not understood: {first_problem(error)}") from error


def _job_query(lookup: Lookup) -> dict[str, Any]:
    return lookup.model_dump(include={"job_id", "cluster", "attempt"}, exclude_none=True)
