"""Sends an evidence set to another service's /v1/attributions, so that its engine makes the diagnosis."""

import json
from collections.abc import Iterator
from datetime import datetime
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

    def diagnose(self, evidence: EvidenceSet) -> Diagnosis:
        return call_with_retries(lambda: self._post(evidence), self._settings.retries, self._settings.timeout)

    def check(self) -> Iterator[Check]:
        try:
            rules = self._post(EvidenceSet(JobFile(state="COMPLETED"), ())).ruleset
        except BackendError as error:
            fix = "Check engine.url, and that engine.token is a write token there."
            yield Check("engine", "failed", str(error), fix)
        else:
            yield Check("engine", "ok", f"{self._settings.url} diagnoses, with the rules {rules}")

    def _post(self, evidence: EvidenceSet) -> Diagnosis:
        manifest = {
            "workload": evidence.job.to_dict(),
            "observations": [item.header.model_dump() for item in evidence.items],
            "coverage": [vars(entry) for entry in evidence.coverage],
        }
        parts: list[Any] = [("manifest", (None, json.dumps(manifest, default=datetime.isoformat), "application/json"))]
        parts += [("stream", (None, item.content.again(), "application/octet-stream")) for item in evidence.items]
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
