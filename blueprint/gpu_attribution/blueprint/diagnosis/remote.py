"""Has another service's engine diagnose a dossier, through its /v1/attributions."""

import json
from collections.abc import Iterator
from typing import Any

import httpx
from pydantic import TypeAdapter, ValidationError

from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import BackendError, call_with_retries
from gpu_attribution.blueprint.core.settings.backends import EngineSettings
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.text.wording import shorten

_DIAGNOSIS = TypeAdapter(Diagnosis)
_CONNECT_SECONDS = 10


class RemoteEngine:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        timeout = httpx.Timeout(settings.timeout, connect=min(_CONNECT_SECONDS, settings.timeout))
        self._client = httpx.Client(base_url=settings.url, verify=settings.tls(), timeout=timeout)

    def diagnose(self, dossier: EvidenceSet) -> Diagnosis:
        return call_with_retries(lambda: self._post(dossier), self._settings.retries, self._settings.timeout)

    def check(self) -> Iterator[Check]:
        try:
            rules = self._post(EvidenceSet(JobFile(state="COMPLETED"), ())).ruleset
        except BackendError as error:
            yield Check(
                "engine", "failed", str(error), "Check engine.url, and that engine.token is a write token there."
            )
        else:
            yield Check("engine", "ok", f"{self._settings.url} diagnoses, with the rules {rules}")

    def _post(self, dossier: EvidenceSet) -> Diagnosis:
        manifest = {
            "workload": dossier.job.model_dump(mode="json", exclude_none=True),
            "observations": [piece.header.model_dump() for piece in dossier.items],
            "coverage": [vars(entry) for entry in dossier.coverage],
        }
        parts: list[Any] = [("manifest", (None, json.dumps(manifest), "application/json"))]
        parts += [("stream", (None, piece.content.again(), "application/octet-stream")) for piece in dossier.items]
        try:
            response = self._client.post("/v1/attributions", files=parts, headers=self._settings.headers())
        except (httpx.HTTPError, OSError) as error:
            raise BackendError(f"{self._settings.url}: {error or type(error).__name__}", transient=True) from error
        if response.status_code != httpx.codes.OK:
            problem = f"{self._settings.url} answered {response.status_code}: {shorten(response.text, 300)}"
            raise BackendError(problem, transient=response.status_code in (429, 502, 503, 504))
        try:
            return _DIAGNOSIS.validate_json(response.content)
        except ValidationError as error:
            raise BackendError(f"{self._settings.url} did not answer with a diagnosis") from error
