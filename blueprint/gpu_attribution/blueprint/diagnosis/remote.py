"""Sends an evidence set to another service's /v1/attributions, so that its engine makes the diagnosis."""

from collections.abc import Iterator

from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import BackendError, call_with_retries
from gpu_attribution.blueprint.diagnosis.service_client import ServiceClient
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.engine import Diagnosis


class RemoteEngine(ServiceClient):
    def diagnose(self, evidence: EvidenceSet) -> Diagnosis:
        return call_with_retries(lambda: self._post(evidence), self.server.retries, self.server.timeout)

    def check(self) -> Iterator[Check]:
        try:
            rules = self._post(EvidenceSet(JobFile(state="COMPLETED"), ())).ruleset
        except BackendError as error:
            fix = "Check engine.url, and that engine.token is a write token there."
            yield Check("engine", "failed", str(error), fix)
        else:
            yield Check("engine", "ok", f"{self.server.url} diagnoses, with the rules {rules}")

    def _post(self, evidence: EvidenceSet) -> Diagnosis:
        manifest = {"workload": evidence.job.to_dict(), "coverage": [vars(entry) for entry in evidence.coverage]}
        return self.parse(Diagnosis, self.upload("/v1/attributions", evidence.items, manifest))
