"""Stores enough of an attempt's evidence to diagnose it again later, with no log and no scheduler."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.core.corrections import Verdict
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.evidence import excerpts, stored_evidence
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.stored_evidence import REPLAY_MANIFEST, StoredEvidence
from gpu_attribution.blueprint.evidence.supplies import is_supplied
from gpu_attribution.engine import Coverage, Diagnosis, InputError, RuleError
from gpu_attribution.engine.correlate.ruleset import Ruleset

_MANIFEST_HEADER = Header(source="attribution: how to replay", kind="fact", collector=REPLAY_MANIFEST)
_MAX_FACT_BYTES = 8 * 2**20


class ReplayManifest(BaseModel):
    """How to rebuild an evidence set from stored evidence. The names of its fields are stored as JSON keys."""

    described: JobFile
    coverage: list[Coverage]
    # The scheduler's records, the topology and the history, as text.
    facts: list[tuple[Header, str]]
    # The stored evidence that belongs to this diagnosis. Any other is left from earlier ones.
    sources: list[str]
    # The digest of the rules at the time, and the verdict that they gave on the stored evidence. It is recorded
    # because those rules may be gone by the time of a replay.
    ruleset: str
    gave: Verdict | None = None

    def reproduces(self, diagnosis: Diagnosis) -> bool:
        """Whether the stored evidence holds all that the verdict rests on."""
        return (self.ruleset, self.gave) == (diagnosis.ruleset, Verdict.of(diagnosis))

    def to_evidence_set(self, stored: Sequence[StoredEvidence]) -> EvidenceSet:
        sources = set(self.sources)
        facts = [EvidenceItem.of_text(header, text) for header, text in self.facts]
        logs = [each.to_item() for each in stored if each.header.source in sources]
        return EvidenceSet(self.described, [*facts, *logs], self.coverage)

    def to_stored(self) -> StoredEvidence:
        content = zstd.compress(self.model_dump_json(exclude_defaults=True).encode())
        return StoredEvidence(_MANIFEST_HEADER, frozenset(), (), content)


def evidence_to_store(evidence: EvidenceSet, diagnosis: Diagnosis, ruleset: Ruleset) -> list[StoredEvidence]:
    """The excerpts to store with a diagnosis, and their manifest. A job that succeeded has none."""
    if diagnosis.cause == "none" and diagnosis.terminal_state == "pass":
        return []
    stored = stored_evidence.make_excerpts(evidence, diagnosis, ruleset.platforms)
    sources = {each.header.source for each in stored}
    others = [item for item in evidence.items if item.header.source not in sources]
    facts = [(item.header, excerpts.read_whole(item, _MAX_FACT_BYTES)) for item in others if item.header.kind == "fact"]
    manifest = ReplayManifest(
        described=replace(evidence.job, name=diagnosis.workload.name),  # the diagnosis has the name masked
        coverage=list(evidence.coverage),
        facts=[(header, text.decode(errors="replace")) for header, text in facts if text],
        sources=sorted(sources),
        ruleset=diagnosis.ruleset,
    )
    if len(manifest.facts) == len(others) and _are_whole_logs(stored, diagnosis, ruleset):
        manifest.gave = Verdict.of(diagnosis)
    elif ruleset.digest == diagnosis.ruleset:  # a remote engine may have other rules
        with suppress(InputError, RuleError):  # a failed replay must not keep the diagnosis from being stored
            manifest.gave = Verdict.of(analyse_evidence(manifest.to_evidence_set(stored), ruleset).diagnosis)
    return [*stored, manifest.to_stored()]


def find_manifest(stored: Sequence[StoredEvidence], diagnosis: Diagnosis, zone: str) -> ReplayManifest | None:
    """None if nothing was stored. An older database holds evidence without a manifest, so one is made up for that."""
    for each in stored:
        if each.header.collector == REPLAY_MANIFEST:
            return ReplayManifest.model_validate_json(zstd.decompress(each.content))
    if not stored:
        return None
    job = JobFile.from_workload(diagnosis.workload, timezone=zone)
    sources = [each.header.source for each in stored if not is_supplied(each.header.source)]
    return ReplayManifest(described=job, coverage=[], facts=[], sources=sources, ruleset="")


def _are_whole_logs(stored: Sequence[StoredEvidence], diagnosis: Diagnosis, ruleset: Ruleset) -> bool:
    """An excerpt keeps a log's tail, so that of a short log is all of it. That of a node's file has no tail."""
    is_short = sum(entry.bytes_read for entry in diagnosis.coverage) <= excerpts.TAIL_BYTES
    return is_short and not any(each.header.collector in ruleset.platforms.node_file_collectors for each in stored)
