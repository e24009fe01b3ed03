"""Cuts a log down to what a diagnosis rests on: its ends, and the lines around each quoted line."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.engine import Evidence
from gpu_attribution.engine.text.chunks import split_into_chunks
from gpu_attribution.engine.text.masking import MASK, mask_blocks
from gpu_attribution.engine.text.reading import MAX_LINE_BYTES, ReadStatus, read_blocks, read_raw

TAIL_BYTES = 256 * 1024
_HEAD_BYTES = 32 * 1024
# How much is kept on either side of a quoted line: in an excerpt with the log's ends, and in one without.
_WIDE_CONTEXT_BYTES, _NARROW_CONTEXT_BYTES = 16 * 1024, 2048
_BLOCK_BYTES = 2**20
_MAX_SERIES_BYTES = 8 * 2**20
# The parts of a quote that differ from the log: masked secrets, and bytes that were not printable.
_REPLACED_TEXT = re.compile(rf"{re.escape(MASK)}|\ufffd")


@dataclass
class ReadResult:
    bytes_read: int = 0
    error: str | None = None


def compress_excerpt(item: EvidenceItem, quotes: Sequence[Evidence], *, with_ends: bool) -> bytes | None:
    """None if the item cannot be read. Omitted lines stay as empty lines, so that the rest keep their numbers."""
    if item.header.kind == "series":
        content = item._replace(deadline=None).open().read(_MAX_SERIES_BYTES + 1)
        return zstd.compress(b"".join(mask_blocks([content]))) if len(content) <= _MAX_SERIES_BYTES else None
    result = ReadResult()
    excerpt = b"".join(compress(mask_blocks(_excerpt(item, result, quotes, with_ends))))
    return excerpt if result.bytes_read else None


def compress(blocks: Iterable[bytes], level: int | None = None) -> Iterator[bytes]:
    compressor = zstd.ZstdCompressor(level)
    yield from map(compressor.compress, blocks)
    yield compressor.flush()


def read_masked(item: EvidenceItem, result: ReadStatus | None = None) -> Iterator[bytes]:
    """The whole content, cleaned and with secrets masked. A read error ends it, and is noted on `result`."""
    item, result = item._replace(deadline=None), result or ReadResult()
    if item.header.kind == "artifact":
        stream = item.open()
        # Cleaning would destroy a pickled dump, and it holds no output of the job.
        if stream.head.startswith(b"\x80"):
            return read_raw(stream, result, _BLOCK_BYTES)
    return mask_blocks(_read_lines(item, result))


def read_whole(item: EvidenceItem, max_bytes: int, *, compressed: bool = False) -> bytes | None:
    """What `read_masked` gives, or None if that is more than `max_bytes` (after compression, if it is asked for)."""
    blocks = compress(read_masked(item)) if compressed else read_masked(item)
    content = bytearray()
    for block in blocks:
        content += block
        if len(content) > max_bytes:
            return None
    return bytes(content)


def contains_quotes(item: EvidenceItem, quotes: Sequence[str]) -> bool:
    """Whether the item has any content, and that holds every one of the quotes."""
    missing = set(map(_search_text, quotes))
    for block in _read_lines(item, ReadResult()):
        missing = {text for text in missing if text not in block}
        if not missing:
            return True
    return False


def _search_text(quote: str) -> bytes:
    """The longest part of a quote that stands unchanged in the log."""
    return max(_REPLACED_TEXT.split(quote), key=len).encode()


def _read_lines(item: EvidenceItem, result: ReadStatus) -> Iterator[bytes]:
    """Blocks of whole lines."""
    chunks = split_into_chunks(read_blocks(item.open(), result, _BLOCK_BYTES))
    return (chunk.buffer[chunk.start : chunk.end] for chunk in chunks)


def _excerpt(item: EvidenceItem, result: ReadResult, quotes: Sequence[Evidence], with_ends: bool) -> Iterator[bytes]:
    context = _WIDE_CONTEXT_BYTES if with_ends else _NARROW_CONTEXT_BYTES
    quoted_lines = {quote.line for quote in quotes if quote.line}
    quoted_texts = {_search_text(quote.text) for quote in quotes if not quote.line}
    line, offset = item.header.first_line or 1, 0
    # The ranges to keep, as offsets in the whole log.
    spans = [(0, _HEAD_BYTES if with_ends else context)]
    # The latest bytes are held back, because they may be the log's tail or the context of a later quote.
    held = b""
    for block in _read_lines(item, result):
        next_line = line + block.count(b"\n")
        starts = [_start_of_line(block, number - line) for number in quoted_lines if line <= number < next_line]
        for text in list(quoted_texts):
            if (start := block.find(text)) >= 0:
                starts.append(start)
                quoted_texts.remove(text)
        spans += [(offset + start - context, offset + start + context) for start in starts]
        line, offset, held = next_line, offset + len(block), held + block
        line_end_before_tail = held.rfind(b"\n", 0, max(0, len(held) - TAIL_BYTES)) + 1
        if ready := line_end_before_tail or max(0, len(held) - MAX_LINE_BYTES):
            yield from _blank_outside(spans, held[:ready], offset - len(held))
            held = held[ready:]
    if with_ends:
        yield held
    else:
        yield from _blank_outside(spans, held, offset - len(held))


def _start_of_line(block: bytes, index: int) -> int:
    return len(block) - len(block.split(b"\n", index)[-1])


def _blank_outside(spans: Sequence[tuple[int, int]], lines: bytes, offset: int) -> Iterator[bytes]:
    """Empties the lines that touch no span. `offset` is where they begin in the log."""
    done = 0
    for low, high in sorted((low - offset, high - offset) for low, high in spans):
        if high > done and low < len(lines):
            start = max(done, lines.rfind(b"\n", 0, max(0, low)) + 1)
            end = lines.find(b"\n", high - 1) + 1 or len(lines)
            yield b"\n" * lines.count(b"\n", done, start) + lines[start:end]
            done = end
    yield b"\n" * lines.count(b"\n", done)
