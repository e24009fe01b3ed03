"""Runs a signature's patterns so that neither a long line nor a site's pattern can hold the scan up."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from gpu_attribution.engine.errors import RuleError
from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.text.patterns import compiled, required_texts

# A longer line is searched in windows of this size, because many a pattern's time grows with the square of the length.
SEARCH_WINDOW_BYTES = 4096
# For one search with a site's pattern, of processor time.
MAX_SEARCH_SECONDS = 1.0

_MARGIN = SEARCH_WINDOW_BYTES // 4
_MOST_WINDOWS = 8


def search_line(signature: Signature, line: bytes) -> re.Match[bytes] | None:
    if len(line) <= SEARCH_WINDOW_BYTES:
        return search(signature, signature.pattern, line)
    for start in _windows(signature.pattern, line):
        match = search(signature, signature.pattern, line, start, start + SEARCH_WINDOW_BYTES)
        # `$` also matches where a window ends. A match that begins that late belongs to the next one.
        if match and (
            start + SEARCH_WINDOW_BYTES >= len(line) or match.start() < start + SEARCH_WINDOW_BYTES - _MARGIN
        ):
            return match
    return None


def search(signature: Signature, pattern: str, text: bytes, *bounds: int) -> re.Match[bytes] | None:
    if not signature.from_site:
        return compiled(pattern).search(text, *bounds)
    try:
        match: re.Match[bytes] | None = _timed(pattern).search(
            text, *bounds, concurrent=False, timeout=MAX_SEARCH_SECONDS
        )
    except TimeoutError:
        start = text[:40].decode(errors="replace")
        raise RuleError(
            f"{signature.file}:{signature.line}: signature {signature.id}: a pattern backtracks, and took more than "
            f"the limit of {MAX_SEARCH_SECONDS:g} s on {len(text):,} bytes that begin {start!r}; "
            "bound its repeats, and let no two of them match the same text"
        ) from None
    return match


@cache
def _timed(pattern: str) -> Any:
    """Nothing can stop `re` outside the main thread."""
    import regex

    return regex.compile(pattern.encode(), regex.MULTILINE | regex.VERSION0)


def _windows(pattern: str, line: bytes) -> Iterator[int]:
    """Their starts: a little before the first few places that hold the pattern's fixed text, and before the last."""
    texts = required_texts(pattern)
    if not texts:
        yield from (0, len(line) - SEARCH_WINDOW_BYTES)
        return
    ended = line + b"\n"
    sought = [(ended.lower(), text.lower()) if caseless else (ended, text) for text, caseless in texts]
    position = 0
    for _ in range(_MOST_WINDOWS):
        places = [place for whole, text in sought if (place := whole.find(text, position)) >= 0]
        if not places:
            return
        yield max(0, min(places) - _MARGIN)
        position = min(places) + _MARGIN
    yield max(0, max(whole.rfind(text) for whole, text in sought) - _MARGIN)


Hit = tuple[Signature, re.Match[bytes]]
_ROLE_ORDER = {"cause": 0, "downstream": 1, "context": 2}


def match_line(signatures: Sequence[Signature], line: bytes) -> list[Hit]:
    """The signatures whose pattern is in the line, the most specific first."""
    hits = [(each, match) for each in signatures if (match := search_line(each, line))]
    hits.sort(key=lambda hit: (-hit[0].priority, _ROLE_ORDER.get(hit[0].role, 3), hit[1].start(), hit[0].id))
    return hits
