"""Parses step time, throughput, batch size and the like from the progress lines of common training frameworks."""

import re
from functools import lru_cache
from typing import NamedTuple

_VALUE = r"(?P<value>\d{1,12}(?:\.\d+)?(?:[eE][+-]?\d{1,2})?)"
_UNIT = r"(?: ?(?:\((?P<before>ms|s|sec)\)|\[(?P<within>ms|s)\]|_(?P<joined>ms|s|secs?|seconds)\b|in s\b))?"
_ASSIGNED_TIME = rf"""{_UNIT}["']? ?[:= ] *{_VALUE} ?(?P<after>ms\b)?(?![\d:])"""
# The first pattern that matches is used.
_STEP_TIMES = (
    rf"(?:time per (?:iteration|step|batch)|(?:step|iter|iteration|batch)[_ /-]?tim(?:e|ing)){_ASSIGNED_TIME}",
    rf"(?:^|[,|;\t] ?|  |\d )(?:time|seconds|dt){_ASSIGNED_TIME}",
)
_PER_STEP = rf"{_VALUE} ?(?:(?P<after>ms)|s|sec)/(?:step|iter|it|batch)\b"
# Time that a rank spends on its own work, without waiting for the others.
_COMPUTE_TIME = rf"\b(?:compute|computation|fwd|forward|gpu)(?:[_ -]?time)?{_ASSIGNED_TIME}"
_RATE = rf"{_VALUE} ?(?:it|steps?|batch)/s\b"
_THROUGHPUT = (
    rf"(?:\btps|\bwps|tokens?(?:[_ ]per[_ ]|/)s\w*(?:/\w+)?|tok/s\w*|TFLOP/s/\w+\)?|tflops\w*)['\"]?[:= ]+{_VALUE}"
)
_BATCH_SIZE = r"(?:global[_ ]batch[_ ]size|\bgbs|\bbatch[_ ]size)['\"]?[:= ]+(\d{1,9})"
_BAR = re.compile(r"\| *(\d{1,12})/(\d+) \[(?:(\d{1,6}):)?(\d\d):(\d\d)<")
_HOST = re.compile(r"\b(?:host|hostname|node)(?:=|: ?| (?=\S*\d))([A-Za-z][\w.-]*)")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
# Only whole words count, since the name of a host, a file or a metric may contain one.
_EVALUATION = re.compile(
    r"(?i)(?<![\w./=-])(?:eval(?:uat(?:e|ing|ion))?|val(?:id(?:at(?:e|ing|ion))?)?|test(?:ing)?|sanity|predicting|map"
    r"|tokenizing)(?![\w./=-]| (?:acc|ppl))"
)
_TRAINING = re.compile(r"(?i)\btrain(?:ing)?\b(?!\.py)")


class ProgressBar(NamedTuple):
    done: int
    total: int
    elapsed: int


# Several checks parse the same few hundred lines.
_cached = lru_cache(maxsize=2048)


@_cached
def step_seconds(line: str) -> float | None:
    """The step time that the line gives, as a field or as a rate such as `1.2it/s`."""
    for pattern in (*_STEP_TIMES, _PER_STEP):
        if match := re.search(pattern, line, re.IGNORECASE):
            return _to_seconds(match)
    rate = re.search(_RATE, line)
    return 1 / float(rate["value"]) if rate and float(rate["value"]) else None


def has_step_time_field(line: str) -> bool:
    return any(re.search(pattern, line, re.IGNORECASE) for pattern in _STEP_TIMES)


@_cached
def host_name(line: str) -> str | None:
    match = _HOST.search(line)
    return match[1] if match else None


def compute_seconds(line: str) -> float | None:
    match = _search(_COMPUTE_TIME, line, "comput", "fwd", "forward", "gpu")
    return _to_seconds(match) if match else None


def throughput(line: str) -> float | None:
    """The value is in the line's own unit, so it can be compared only with other lines of the same job."""
    match = re.search(_THROUGHPUT, _THOUSANDS.sub("", line), re.IGNORECASE)
    return (float(match["value"]) or None) if match else None


@_cached
def batch_size(line: str) -> int | None:
    match = _search(_BATCH_SIZE, line, "batch", "gbs")
    return int(match[1]) if match else None


def progress_bar(line: str) -> ProgressBar | None:
    match = _BAR.search(line)
    if not match:
        return None
    done, total, hours, minutes, seconds = (int(group or 0) for group in match.groups())
    return ProgressBar(done, total, 3600 * hours + 60 * minutes + seconds)


@_cached
def is_evaluation(line: str) -> bool:
    """Whether the line counts batches of evaluation or data preparation, rather than training steps."""
    label = re.split(r"\||(?i:\b(?:step|iter|iteration)[ :=]+\d|loss)", line, maxsplit=1)[0]
    return bool(_EVALUATION.search(label)) and not _TRAINING.search(label)


def _search(pattern: str, line: str, *words: str) -> re.Match[str] | None:
    """Searches without regard to case. Every match contains one of `words`, which are much quicker to look for."""
    return re.search(pattern, line, re.IGNORECASE) if any(map(line.lower().__contains__, words)) else None


def _to_seconds(match: re.Match[str]) -> float | None:
    in_milliseconds = "ms" in (unit.lower() for unit in match.groupdict().values() if unit)
    return float(match["value"]) / (1000 if in_milliseconds else 1) or None
