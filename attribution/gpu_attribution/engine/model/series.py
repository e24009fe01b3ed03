"""A metric's series, in the form that the Prometheus HTTP API returns."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.engine.text.wording import printable

_RESPONSE = re.compile(rb'"resultType"\s*:\s*"matrix"')
_RESULT = re.compile(rb'(?:^\s*|"result"\s*:\s*)\[\s*\{\s*"(?:metric"\s*:\s*\{|values"\s*:\s*\[\s*\[)')
_OPENING = re.compile(rb'\s*(?:\{\s*"(?:status|data|resultType|result|warnings|infos)"|\[\s*\{\s*"(?:metric|values)")')
_HOST_AND_PORT = re.compile(r"(?:\[([0-9a-fA-F:]{2,45})\]|([^\s:/]{1,253}))(?::\d+)?")
# The years 1980 and 2200, in seconds. A time that is given in milliseconds lies far beyond them.
_EARLIEST, _LATEST = 315_532_800, 7_258_118_400


class MetricSample(NamedTuple):
    time: float
    value: float


class Series(NamedTuple):
    labels: Mapping[str, str]
    # The samples are in order of time, and their values are finite.
    samples: Sequence[MetricSample]

    @property
    def name(self) -> str:
        return self.labels.get("__name__", "")


def is_series(head: bytes) -> bool:
    """Whether a file that starts with these bytes is a saved answer to a range query."""
    head = head[:4096].removeprefix(b"\xef\xbb\xbf")
    return bool(_OPENING.match(head) and (_RESPONSE.search(head) or _RESULT.search(head)))


def to_series(entry: object) -> Series:
    """Validates one element of a query's result. Raises ValueError if it is not a named series."""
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
        samples = [MetricSample(float(time), float(value)) for time, value in pairs]
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a sample is not a pair of numbers") from None
    if not all(_EARLIEST < sample.time < _LATEST for sample in samples):
        raise ValueError("a time is not in seconds since 1970")
    return Series(labels, sorted(sample for sample in samples if math.isfinite(sample.value)))


def node_from_labels(labels: Mapping[str, str], node_labels: Sequence[str], hosts: Hosts) -> str | None:
    """The series' node. A label that names a cluster node is preferred, because others may name a pod or a proxy."""
    found = (_HOST_AND_PORT.fullmatch(labels.get(label, "")) for label in node_labels)
    names = [name for match in found if match and (name := hosts.canonical_name(printable(match[1] or match[2])))]
    known = (name for name in names if hosts.allocated(name) or hosts.is_named_like_a_node(name))
    return next(known, names[0] if names else None)
