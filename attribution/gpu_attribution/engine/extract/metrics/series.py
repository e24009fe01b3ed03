"""Reads a saved answer of the Prometheus HTTP API, within fixed limits and without trusting anything in it."""

import json
import re
from collections import Counter
from collections.abc import Iterator

from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.series import Series, to_series
from gpu_attribution.engine.text.reading import Readable, as_utf8, read_raw
from gpu_attribution.engine.text.wording import plural, printable, shorten

MAX_SOURCE_BYTES = 256 * 2**20
# Parsed JSON takes twenty times the memory of its text, so a larger source is parsed one series at a time.
MAX_SERIES_BYTES = 16 * 2**20
MAX_SERIES = 1_000_000

_LIST = re.compile(r'\A\s*+\[|"result"\s*+:\s*+\[')
_BETWEEN = re.compile(r"[\s,]*")


def read_series(stream: Readable, source: Source) -> Iterator[Series]:
    """Yields the valid series that hold samples. What is wrong with the others is recorded on `source`."""
    problems: Counter[str] = Counter()
    count = 0
    try:
        text = _read_text(stream, source)
        entries = _find_result(json.loads(text)) if len(text) <= MAX_SERIES_BYTES else _decode_in_windows(text)
        for count, entry in enumerate(entries, 1):
            if count > MAX_SERIES:
                raise ValueError(f"it holds more than the limit of {MAX_SERIES:,} series")
            try:
                series = to_series(entry)
            except ValueError as error:
                problems[str(error)] += 1
                continue
            if series.samples:
                yield series
    except (ValueError, RecursionError) as error:
        source.error = source.error or shorten(printable(f"not readable as series: {error}"), 300)
        return
    if problems:
        source.error = f"{plural(problems.total(), 'result')} of {count:,} not read: {min(problems)}"


def _read_text(stream: Readable, source: Source) -> str:
    content = bytearray()
    for block in as_utf8(read_raw(stream, source, 2**20), source):
        content += block
        if len(content) > MAX_SOURCE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    return content.decode("utf-8-sig", errors="replace").rstrip("\0")


def _decode_in_windows(text: str) -> Iterator[object]:
    """Decodes each series from a window of the text. A streaming parser would put no limit on a series' size."""
    if not (opening := _LIST.search(text, 0, MAX_SERIES_BYTES)):
        raise ValueError("it holds no list under data.result")
    decoder, start, used = json.JSONDecoder(), opening.end(), 0
    window = text[start : start + MAX_SERIES_BYTES]
    while True:
        used = _BETWEEN.match(window, used).end()  # type: ignore[union-attr]
        if window.startswith("]", used):
            return
        try:
            entry, used = decoder.raw_decode(window, used)
        except json.JSONDecodeError:
            if not used:
                raise ValueError(
                    f"a series is damaged, or larger than the limit of {MAX_SERIES_BYTES >> 20} MiB"
                ) from None
            start, used = start + used, 0
            window = text[start : start + MAX_SERIES_BYTES]
        else:
            yield entry


def _find_result(document: object) -> list[object]:
    if isinstance(document, dict) and document.get("status") == "error":
        raise ValueError(f"the query failed: {document.get('error')}")
    for key in ("data", "result"):
        if isinstance(document, dict):
            document = document.get(key, document)
    if not isinstance(document, list):
        raise ValueError("it holds no list under data.result")
    return document
