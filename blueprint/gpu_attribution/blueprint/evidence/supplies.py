"""The files that a job's owner supplies, and the copies that later diagnoses read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.evidence import excerpts
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.evidence.spool import InMemory
from gpu_attribution.blueprint.evidence.stored_evidence import StoredEvidence
from gpu_attribution.engine import Coverage, Diagnosis, Evidence
from gpu_attribution.engine.model.events import Source

SUPPLIED = "supplied"
# No collector's source begins so, and whatever is uploaded does.
PREFIX = f"{SUPPLIED}:"

_UNFINISHED = "supplied while the job ran"
# All logs are kept whole if together they are this small; and of everything, at most this much once it is packed.
_MOST_WHOLE_BYTES = 32 * 2**20
_MOST_KEPT_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Supply:
    items: Sequence[EvidenceItem] = ()
    # The sources that may lack their end, as the job was still running.
    unfinished: frozenset[str] = frozenset()

    @property
    def coverage(self) -> Coverage:
        if self.unfinished:
            return Coverage(
                collector=SUPPLIED, status="partial", error=f"{_UNFINISHED}; supply them again once it ends"
            )
        return Coverage(collector=SUPPLIED, status="ok")


def is_supplied(source: str) -> bool:
    return source.startswith(PREFIX)


def from_stored(kept: Sequence[StoredEvidence]) -> Supply:
    own = [each for each in kept if is_supplied(each.header.source)]
    unfinished = frozenset(each.header.source for each in own if _UNFINISHED in each.shows)
    return Supply([EvidenceItem(each.header, InMemory(each.content)) for each in own], unfinished)


def from_upload(pieces: Sequence[EvidenceItem], earlier: Supply, *, running: bool) -> Supply:
    """Whatever its sender calls it, each is a job's log or dump. It takes the place of one of the same name."""
    fresh = {}
    for piece in pieces:
        source = PREFIX + piece.header.source[-4000:]
        kind = "artifact" if piece.header.kind == "artifact" else "log"
        header = piece.header.model_copy(update={"source": source, "kind": kind, "collector": SUPPLIED})
        fresh[source] = EvidenceItem(header, piece.content)
    unfinished = earlier.unfinished.union(fresh) if running else earlier.unfinished.difference(fresh)
    return Supply([*({each.header.source: each for each in earlier.items} | fresh).values()], unfinished)


def to_stored(supply: Supply, diagnosis: Diagnosis) -> Iterator[StoredEvidence]:
    """With secrets masked. If there is no room for all, what is quoted comes first."""
    quotes: defaultdict[str, list[Evidence]] = defaultdict(list)
    for symptom in diagnosis.symptoms:
        for quote in symptom.evidence:
            quotes[quote.source].append(quote)
    for quote in (quote for finding in diagnosis.findings for quote in finding.evidence):
        quotes[quote.source].append(quote)
    small = _fit([piece for piece in supply.items if piece.header.kind == "log"], _MOST_WHOLE_BYTES)
    room = _MOST_KEPT_BYTES
    for piece in sorted(supply.items, key=lambda piece: piece.header.source not in quotes):
        source = piece.header.source
        if small or piece.header.kind == "artifact":
            content = _whole(piece, room)
        else:
            content = excerpts.compress_excerpt(piece, quotes.get(source, ()), with_ends=True)
        if content and len(content) <= room:
            room -= len(content)
            yield StoredEvidence(
                piece.header, frozenset([_UNFINISHED] if source in supply.unfinished else ()), (), content
            )


def _fit(pieces: Sequence[EvidenceItem], room: int) -> bool:
    for piece in pieces:
        stream = piece.open()
        try:
            while room >= 0 and (block := stream.read(2**20)):
                room -= len(block)
        except OSError:  # the diagnosis names a damaged stream
            continue
    return room >= 0


def _whole(piece: EvidenceItem, room: int) -> bytes | None:
    packer, packed = zstd.ZstdCompressor(), bytearray()
    for block in excerpts.read_masked(piece, Source(name="", log="")):
        packed += packer.compress(block)
        if len(packed) > room:
            return None
    return bytes(packed) + packer.flush()
