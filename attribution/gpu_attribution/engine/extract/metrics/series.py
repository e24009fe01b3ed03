"""Reads series in the form of the Prometheus HTTP API. Nothing in them is trusted."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.engine.text.reading import Readable, as_utf8, read_raw
from gpu_attribution.engine.text.wording import plural, printable, shorten

LARGEST_SOURCE = 256 * 2**20
# JSON takes twenty times its size to parse, so a larger source is parsed a series at a time.
LARGEST_SERIES = 16 * 2**20
MOST_SERIES = 1_000_000

_RESPONSE = re.compile(rb'"resultType"\s*:\s*"matrix"')
_RESULT = re.compile(rb'(?:^\s*|"result"\s*:\s*)\[\s*\{\s*"(?:metric"\s*:\s*\{|values"\s*:\s*\[\s*\[)')
_OPENING = re.compile(rb'\s*(?:\{\s*"(?:status|data|resultType|result|warnings|infos)"|\[\s*\{\s*"(?:metric|values)")')
_LIST = re.compile(r'\A\s*+\[|"result"\s*+:\s*+\[')
_BETWEEN = re.compile(r"[\s,]*")
_HOST_AND_PORT = re.compile(r"(?:\[([0-9a-fA-F:]{2,45})\]|([^\s:/]{1,253}))(?::\d+)?")
# From 1980 to 2200. A time in milliseconds lies far beyond.
_EARLIEST, _LATEST = 315_532_800, 7_258_118_400


class Sample(NamedTuple):
    time: float
    value: float


class Series(NamedTuple):
    labels: Mapping[str, str]
    # In order of time, and all finite.
    samples: Sequence[Sample]

    @property
    def name(self) -> str:
        return self.labels.get("__name__", "")


def is_series(head: bytes) -> bool:
    """Whether the start of a file is that of a saved answer to a range query."""
    head = head[:4096].removeprefix(b"\xef\xbb\xbf")
    return bool(_OPENING.match(head) and (_RESPONSE.search(head) or _RESULT.search(head)))


def read_series(stream: Readable, source: Source) -> Iterator[Series]:
    """The sound series that hold samples. What is wrong with the rest is noted on `source`."""
    problems: Counter[str] = Counter()
    count = 0
    try:
        text = _whole(stream, source)
        for entry in _result_of(json.loads(text)) if len(text) <= LARGEST_SERIES else _one_by_one(text):
            if (count := count + 1) > MOST_SERIES:
                raise ValueError(f"it holds more than the limit of {MOST_SERIES:,} series")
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


def to_series(entry: object) -> Series:
    """One element of a result. Raises ValueError if it is not a named series."""
    if not isinstance(entry, dict) or not isinstance(labels := entry.get("metric"), dict):
        raise ValueError("no `metric` holds the labels")
    if not all(isinstance(value, str) for value in labels.values()):
        raise ValueError("a label's value is not text")
    if "__name__" not in labels:
        raise ValueError("no `__name__`; save the metric itself, not a function of it")
    pairs = entry.get("values", [entry.get("value")])
    if not isinstance(pairs, list) or not all(isinstance(pair, list) for pair in pairs):
        raise ValueError("`values` is not a list of [time, value]")
    try:
        samples = [Sample(float(time), float(value)) for time, value in pairs]
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a sample is not a pair of numbers") from None
    if not all(_EARLIEST < sample.time < _LATEST for sample in samples):
        raise ValueError("a time is not in seconds since 1970")
    return Series(labels, sorted(sample for sample in samples if math.isfinite(sample.value)))


def node_named(labels: Mapping[str, str], node_labels: Sequence[str], hosts: Hosts) -> str | None:
    """The first label that names one of the cluster's nodes wins: another may be a pod's name, or a proxy's."""
    found = (_HOST_AND_PORT.fullmatch(labels.get(label, "")) for label in node_labels)
    names = [name for match in found if match and (name := hosts.spell(printable(match[1] or match[2])))]
    known = (name for name in names if hosts.allocated(name) or hosts.is_named_like_a_node(name))
    return next(known, names[0] if names else None)


def _whole(stream: Readable, source: Source) -> str:
    content = bytearray()
    for block in as_utf8(read_raw(stream, source, 2**20)):
        content += block
        if len(content) > LARGEST_SOURCE:
            raise ValueError(f"it is larger than the limit of {LARGEST_SOURCE >> 20} MiB")
    return content.decode("utf-8-sig", errors="replace").rstrip("\0")


def _one_by_one(text: str) -> Iterator[object]:
    if not (opening := _LIST.search(text, 0, LARGEST_SERIES)):
        raise ValueError("it holds no list under data.result")
    decoder, start, used = json.JSONDecoder(), opening.end(), 0
    window = text[start : start + LARGEST_SERIES]
    while True:
        used = _BETWEEN.match(window, used).end()  # type: ignore[union-attr]
        if window.startswith("]", used):
            return
        try:
            entry, used = decoder.raw_decode(window, used)
        except json.JSONDecodeError:
            if not used:
                raise ValueError(
                    f"a series is damaged, or larger than the limit of {LARGEST_SERIES >> 20} MiB"
                ) from None
            start, used = start + used, 0
            window = text[start : start + LARGEST_SERIES]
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
