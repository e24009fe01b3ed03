"""The evidence that is stored with a diagnosis, and how it stands in for a log that was emptied or rotated away."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.evidence import excerpts
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.spool import InMemory
from gpu_attribution.engine import Coverage, Diagnosis, Evidence
from gpu_attribution.engine.model.events import Source

STORE = "store"
# The collector of the one keepsake that is no evidence itself, but says how to put the others together again.
REPLAY_MANIFEST = "recipe"

_MOST_UNQUOTED_LOGS = 8
_MOST_ARTIFACT_BYTES = 32 * 2**20


@dataclass(frozen=True)
class StoredEvidence:
    header: Header
    # The symptoms and findings that quoted it, and the lines that they quoted.
    shows: frozenset[str]
    quotes: tuple[str, ...]
    # Masked, and packed with zstd.
    content: bytes


def make_excerpts(dossier: EvidenceSet, diagnosis: Diagnosis) -> list[StoredEvidence]:
    """Every source that is quoted, and the job's own logs."""
    if diagnosis.cause == "none" and diagnosis.terminal_state == "pass":
        return []
    quoted = _quoted(diagnosis)
    pieces = [piece for piece in dossier.items if not _is_left_by_the_job(piece.header)]
    own = [piece.header.source for piece in pieces if _is_own_log(piece.header)]
    kept = _artifacts([piece for piece in dossier.items if _is_left_by_the_job(piece.header)], quoted)
    for piece in pieces:
        header, quotes = piece.header, quoted.get(piece.header.source, [])
        # The scheduler keeps its own records.
        if header.collector and (quotes or header.source in own[:_MOST_UNQUOTED_LOGS]):
            evidence = [each for _, each in quotes]
            if content := excerpts.compress_excerpt(piece, evidence, with_ends=header.collector != "node_files"):
                shows = frozenset(name for name, _ in quotes)
                kept.append(StoredEvidence(header, shows, tuple(each.text for each in evidence), content))
    return kept


def _is_own_log(header: Header) -> bool:
    return header.collector in ("job_files", "pod_logs") and header.kind == "log"


def _is_left_by_the_job(header: Header) -> bool:
    return header.kind == "artifact" and header.collector in ("job_files", STORE)


def _artifacts(
    pieces: Sequence[EvidenceItem], quoted: Mapping[str, list[tuple[str, Evidence]]]
) -> list[StoredEvidence]:
    """A requeued job overwrites its dumps. They are kept whole, and all or none: a few would mean something else."""
    shows = frozenset(name for piece in pieces for name, _ in quoted.get(piece.header.source, ()))
    kept, room = [], _MOST_ARTIFACT_BYTES
    for piece in pieces if shows else ():
        packer, parts = zstd.ZstdCompressor(), []
        for block in excerpts.read_masked(piece, Source(name="", log="")):
            if (room := room - len(block)) < 0:
                return []
            parts.append(packer.compress(block))
        kept.append(StoredEvidence(piece.header, shows, (), b"".join([*parts, packer.flush()])))
    return kept


def restore(dossier: EvidenceSet, diagnosis: Diagnosis, kept: Sequence[StoredEvidence]) -> EvidenceSet | None:
    """The dossier with what it has lost since the last diagnosis; None if it has lost nothing."""
    fresh = {piece.header.source: piece for piece in dossier.items}
    quoted = _quoted(diagnosis)
    shown = {name for quotes in quoted.values() for name, _ in quotes}
    restored = False
    for keepsake in kept:
        source = keepsake.header.source
        piece = fresh.get(source)
        # A rotated log shows the same under another name, and a log may hold lines that are no longer quoted.
        if (keepsake.shows and keepsake.shows <= shown) or (piece and _still_holds(piece, keepsake)):
            continue
        if any(name not in keepsake.shows for name, _ in quoted.get(source, ())):
            source = f"{source[:4000]} (kept)"
        header = keepsake.header.model_copy(update={"source": source, "collector": STORE})
        fresh[source], restored = EvidenceItem(header, InMemory(keepsake.content)), True
    coverage = (*dossier.coverage, Coverage(collector=STORE, status="ok"))
    return replace(dossier, items=list(fresh.values()), coverage=coverage) if restored else None


def _still_holds(piece: EvidenceItem, keepsake: StoredEvidence) -> bool:
    """What is quoted of a series or a dump is worded from its values, and is not in it."""
    return piece.header.kind in ("series", "artifact") or excerpts.contains_quotes(piece, keepsake.quotes)


def _quoted(diagnosis: Diagnosis) -> dict[str, list[tuple[str, Evidence]]]:
    by_source = defaultdict(list)
    for name, evidence in _quotes(diagnosis):
        by_source[evidence.source].append((name, evidence))
    return by_source


def _quotes(diagnosis: Diagnosis) -> Iterator[tuple[str, Evidence]]:
    for symptom in diagnosis.symptoms:
        yield from ((f"{symptom.name}: {each.text}", each) for each in symptom.evidence)
    for finding in diagnosis.findings:
        yield from ((f"{finding.id}: {each.text}", each) for each in finding.evidence)
