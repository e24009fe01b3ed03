"""Reads series in the form of the Prometheus HTTP API. Nothing in them is trusted."""

import json
import re
from collections import Counter
from collections.abc import Iterator

from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.series import (
    Series,
    to_series,
)
from gpu_attribution.engine.text.reading import Readable, as_utf8, read_raw
from gpu_attribution.engine.text.wording import plural, printable, shorten

MAX_SOURCE_BYTES = 256 * 2**20
# JSON takes twenty times its size to parse, so a larger source is parsed a series at a time.
MAX_SERIES_BYTES = 16 * 2**20
MAX_SERIES = 1_000_000

_LIST = re.compile(r'\A\s*+\[|"result"\s*+:\s*+\[')
_BETWEEN = re.compile(r"[\s,]*")


def read_series(stream: Readable, source: Source) -> Iterator[Series]:
    """The sound series that hold samples. What is wrong with the rest is noted on `source`."""
    problems: Counter[str] = Counter()
    count = 0
    try:
        text = _whole(stream, source)
        for entry in _result_of(json.loads(text)) if len(text) <= MAX_SERIES_BYTES else _one_by_one(text):
            if (count := count + 1) > MAX_SERIES:
                raise ValueError(f"it holds more than the limit of {MAX_SERIES:,} series")
            try:
                series = to_series(entry)
            except ValueError as error:
                problems[str(error)] += 1
            else:
                yield from [series] if series.samples else []
    except (ValueError, RecursionError) as error:
        source.error = source.error or shorten(printable(f"not readable as series: {error}"), 300)
        return
    if problems:
        source.error = f"{plural(problems.total(), 'result')} of {count:,} not read: {min(problems)}"


def _whole(stream: Readable, source: Source) -> str:
    content = bytearray()
    for block in as_utf8(read_raw(stream, source, 2**20), source):
        content += block
        if len(content) > MAX_SOURCE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    return content.decode("utf-8-sig", errors="replace").rstrip("\0")


def _one_by_one(text: str) -> Iterator[object]:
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


def _result_of(document: object) -> list[object]:
    if isinstance(document, dict) and document.get("status") == "error":
        raise ValueError(f"the query failed: {document.get('error')}")
    for key in ("data", "result"):
        if isinstance(document, dict):
            document = document.get(key, document)
    if not isinstance(document, list):
        raise ValueError("it holds no list under data.result")
    return document
