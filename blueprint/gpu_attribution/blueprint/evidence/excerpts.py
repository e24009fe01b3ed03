"""Cuts a log down to what a diagnosis rests on: its ends, and the surroundings of each quoted line."""

import re
from collections.abc import Iterator, Sequence

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.engine import Evidence
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.chunks import split_into_chunks
from gpu_attribution.engine.text.masking import MASK, mask_blocks
from gpu_attribution.engine.text.reading import MAX_LINE_BYTES, read_blocks, read_raw

_BLOCK = 2**20
_HEAD, _TAIL, _AROUND = 32 * 1024, 256 * 1024, 16 * 1024
_AROUND_IN_A_NODE_LOG = 2048
_LARGEST_SERIES = 8 * 2**20
_CHANGED_IN_A_QUOTE = re.compile(rf"{re.escape(MASK)}|\ufffd")


def compress_excerpt(piece: EvidenceItem, quotes: Sequence[Evidence], *, with_ends: bool) -> bytes | None:
    """Lines that are left out stay as empty lines, so that the rest keep their numbers. None if it cannot be read."""
    source = Source(name="", log="")
    if piece.header.kind == "series":
        content = piece._replace(deadline=None).open().read(_LARGEST_SERIES + 1)
        return zstd.compress(b"".join(mask_blocks([content]))) if len(content) <= _LARGEST_SERIES else None
    packer = zstd.ZstdCompressor()
    parts = [packer.compress(block) for block in mask_blocks(_excerpt(piece, source, quotes, with_ends))]
    return b"".join([*parts, packer.flush()]) if source.bytes_read else None


def read_masked(piece: EvidenceItem, source: Source) -> Iterator[bytes]:
    """Text is cleaned and masked. A pickled dump would not survive that, and holds no output of the job."""
    piece = piece._replace(deadline=None)
    if piece.header.kind == "artifact" and (stream := piece.open()).head.startswith(b"\x80"):
        return read_raw(stream, source, _BLOCK)
    return mask_blocks(_blocks(piece, source))


def contains_quotes(piece: EvidenceItem, quotes: Sequence[str]) -> bool:
    missing, empty = set(map(_needle, quotes)), True
    for block in _blocks(piece, Source(name="", log="")):
        missing, empty = {needle for needle in missing if needle not in block}, False
        if not missing:
            break
    return not (missing or empty)


def _needle(quote: str) -> bytes:
    return max(_CHANGED_IN_A_QUOTE.split(quote), key=len).encode()


def _blocks(piece: EvidenceItem, source: Source) -> Iterator[bytes]:
    blocks = read_blocks(piece.open(), source, _BLOCK)
    return (chunk.buffer[chunk.start : chunk.end] for chunk in split_into_chunks(blocks))


def _excerpt(piece: EvidenceItem, source: Source, quotes: Sequence[Evidence], with_ends: bool) -> Iterator[bytes]:
    around = _AROUND if with_ends else _AROUND_IN_A_NODE_LOG
    numbers = {each.line for each in quotes if each.line}
    needles = {_needle(each.text) for each in quotes if not each.line}
    line, offset = piece.header.first_line or 1, 0
    # Offsets in the whole log. The last bytes are held back, because what comes next may want them.
    spans, held = [(0, _HEAD if with_ends else around)], b""
    for block in _blocks(piece, source):
        count = block.count(b"\n")
        places = [_start_of_line(block, number - line) for number in numbers if line <= number < line + count]
        found = {needle: place for needle in needles if (place := block.find(needle)) >= 0}
        needles -= found.keys()
        spans += [(offset + place - around, offset + place + around) for place in (*places, *found.values())]
        line, offset, held = line + count, offset + len(block), held + block
        if ready := held.rfind(b"\n", 0, max(0, len(held) - _TAIL)) + 1 or max(0, len(held) - MAX_LINE_BYTES):
            yield from _only(held[:ready], offset - len(held), spans)
            held = held[ready:]
    yield from [held] if with_ends else _only(held, offset - len(held), spans)


def _start_of_line(block: bytes, index: int) -> int:
    return len(block) - len(block.split(b"\n", index)[-1])


def _only(lines: bytes, offset: int, spans: Sequence[tuple[int, int]]) -> Iterator[bytes]:
    done = 0
    for low, high in sorted((low - offset, high - offset) for low, high in spans):
        if high > done and low < len(lines):
            start = max(done, lines.rfind(b"\n", 0, max(0, low)) + 1)
            end = lines.find(b"\n", high - 1) + 1 or len(lines)
            yield b"\n" * lines.count(b"\n", done, start) + lines[start:end]
            done = end
    yield b"\n" * lines.count(b"\n", done)
