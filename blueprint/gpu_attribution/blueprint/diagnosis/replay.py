"""Puts an attempt's kept evidence together again, so that it can be judged with no log and no scheduler."""

from collections.abc import Sequence

from pydantic import BaseModel

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.core.corrections import Verdict
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.evidence import excerpts, stored_evidence
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.spool import InMemory
from gpu_attribution.blueprint.evidence.stored_evidence import REPLAY_MANIFEST, StoredEvidence
from gpu_attribution.blueprint.evidence.supplies import is_supplied
from gpu_attribution.engine import Coverage, Diagnosis, InputError, RuleError
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.events import Source

_HEADER = Header(source="attribution: how to replay", kind="fact", collector=REPLAY_MANIFEST)
_LARGEST_FACT = 8 * 2**20
# Up to this size, the excerpt of a log is all of it.
_KEPT_WHOLE = 256 * 1024


class ReplayManifest(BaseModel):
    described: JobFile
    coverage: list[Coverage]
    # What the scheduler, the topology and history said.
    facts: list[tuple[Header, str]]
    # The keepsakes that belong to it. Others are left from earlier diagnoses.
    sources: list[str]
    # The verdict that all this gave under those rules. They may be gone by the time that others are tried.
    ruleset: str
    gave: Verdict | None = None

    def reproduces(self, diagnosis: Diagnosis) -> bool:
        """Whether nothing that the verdict rests on was left out."""
        return (self.ruleset, self.gave) == (diagnosis.ruleset, Verdict.of(diagnosis))

    def to_evidence_set(self, kept: Sequence[StoredEvidence]) -> EvidenceSet:
        wanted = set(self.sources)
        logs = [EvidenceItem(each.header, InMemory(each.content)) for each in kept if each.header.source in wanted]
        return EvidenceSet(
            self.described, [*(EvidenceItem.of_text(*fact) for fact in self.facts), *logs], self.coverage
        )

    def as_keepsake(self) -> StoredEvidence:
        return StoredEvidence(
            _HEADER, frozenset(), (), zstd.compress(self.model_dump_json(exclude_defaults=True).encode())
        )


def evidence_to_store(dossier: EvidenceSet, diagnosis: Diagnosis, ruleset: Ruleset) -> list[StoredEvidence]:
    """The keepsakes of a diagnosis, and their recipe."""
    if diagnosis.cause == "none" and diagnosis.terminal_state == "pass":
        return []
    kept = stored_evidence.make_excerpts(dossier, diagnosis)
    sources = {each.header.source for each in kept}
    rest = [piece for piece in dossier.items if piece.header.source not in sources]
    facts = [(piece.header, text) for piece in rest if piece.header.kind == "fact" and (text := _text(piece))]
    recipe = ReplayManifest(
        described=dossier.job.model_copy(update={"name": diagnosis.workload.name}),  # which is masked
        coverage=list(dossier.coverage),
        facts=facts,
        sources=sorted(sources),
        ruleset=diagnosis.ruleset,
    )
    if len(facts) == len(rest) and _are_whole(kept, diagnosis):
        recipe.gave = Verdict.of(diagnosis)
    elif ruleset.digest == diagnosis.ruleset:  # a remote engine may have other rules
        recipe.gave = _tried(recipe.to_evidence_set(kept), ruleset)
    return [*kept, recipe.as_keepsake()]


def find_manifest(kept: Sequence[StoredEvidence], diagnosis: Diagnosis, zone: str) -> ReplayManifest | None:
    """For evidence that was kept without one, as much of it as the diagnosis tells. None if nothing was kept."""
    if stored := next((each for each in kept if each.header.collector == REPLAY_MANIFEST), None):
        return ReplayManifest.model_validate_json(zstd.decompress(stored.content))
    if not kept:
        return None
    described = {name: value for name, value in vars(diagnosis.workload).items() if name in JobFile.model_fields}
    sources = [each.header.source for each in kept if not is_supplied(each.header.source)]
    return ReplayManifest(
        described=JobFile(**described, timezone=zone), coverage=[], facts=[], sources=sources, ruleset=""
    )


def _are_whole(kept: Sequence[StoredEvidence], diagnosis: Diagnosis) -> bool:
    small = sum(entry.bytes_read for entry in diagnosis.coverage) <= _KEPT_WHOLE
    return small and not any(each.header.collector == "node_files" for each in kept)


def _tried(dossier: EvidenceSet, ruleset: Ruleset) -> Verdict | None:
    """A failure here must not cost the diagnosis."""
    try:
        return Verdict.of(analyse_evidence(dossier, ruleset).diagnosis)
    except (InputError, RuleError):
        return None


def _text(piece: EvidenceItem) -> str | None:
    content = b""
    for block in excerpts.read_masked(piece, Source(name="", log="")):
        if len(content := content + block) > _LARGEST_FACT:
            return None
    return content.decode(errors="replace")
