"""What a progress line says of its own speed, in the words of the common training frameworks."""

import re
from functools import lru_cache
from typing import NamedTuple

_VALUE = r"(?P<value>\d{1,12}(?:\.\d+)?(?:[eE][+-]?\d{1,2})?)"
_UNIT = r"(?: ?(?:\((?P<before>ms|s|sec)\)|\[(?P<within>ms|s)\]|_(?P<joined>ms|s|secs?|seconds)\b|in s\b))?"
_IS = rf"""{_UNIT}["']? ?[:= ] *{_VALUE} ?(?P<after>ms\b)?(?![\d:])"""
# The first that matches is used.
_STEP_TIMES = (
    rf"(?:time per (?:iteration|step|batch)|(?:step|iter|iteration|batch)[_ /-]?tim(?:e|ing)){_IS}",
    rf"(?:^|[,|;\t] ?|  |\d )(?:time|seconds|dt){_IS}",
)
_PER_STEP = rf"{_VALUE} ?(?:(?P<after>ms)|s|sec)/(?:step|iter|it|batch)\b"
# Time that a rank spends on its own work, without waiting for the others.
_OWN_TIME = rf"\b(?:compute|computation|fwd|forward|gpu)(?:[_ -]?time)?{_IS}"
_RATE = rf"{_VALUE} ?(?:it|steps?|batch)/s\b"
_THROUGHPUT = (
    rf"(?:\btps|\bwps|tokens?(?:[_ ]per[_ ]|/)s\w*(?:/\w+)?|tok/s\w*|TFLOP/s/\w+\)?|tflops\w*)['\"]?[:= ]+{_VALUE}"
)
_BATCH = r"(?:global[_ ]batch[_ ]size|\bgbs|\bbatch[_ ]size)['\"]?[:= ]+(\d{1,9})"
_BAR = re.compile(r"\| *(\d{1,12})/(\d+) \[(?:(\d{1,6}):)?(\d\d):(\d\d)<")
_HOST = re.compile(r"\b(?:host|hostname|node)(?:=|: ?| (?=\S*\d))([A-Za-z][\w.-]*)")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
# Whole words only: a host, a file or a metric may have one in its name.
_EVALUATION = re.compile(
    r"(?i)(?<![\w./=-])(?:eval(?:uat(?:e|ing|ion))?|val(?:id(?:at(?:e|ing|ion))?)?|test(?:ing)?|sanity|predicting|map"
    r"|tokenizing)(?![\w./=-]| (?:acc|ppl))"
)
_TRAINING = re.compile(r"(?i)\btrain(?:ing)?\b(?!\.py)")


class Bar(NamedTuple):
    done: int
    total: int
    elapsed: int


# Several checks ask these of the same few hundred lines.
_remembered = lru_cache(maxsize=2048)


@_remembered
def step_seconds(line: str) -> float | None:
    for pattern in (*_STEP_TIMES, _PER_STEP):
        if match := re.search(pattern, line, re.IGNORECASE):
            return _seconds(match)
    rate = re.search(_RATE, line)
    return 1 / float(rate["value"]) if rate and float(rate["value"]) else None


def names_step_time(line: str) -> bool:
    return any(re.search(pattern, line, re.IGNORECASE) for pattern in _STEP_TIMES)


@_remembered
def host(line: str) -> str | None:
    match = _HOST.search(line)
    return match[1] if match else None


def own_seconds(line: str) -> float | None:
    match = _search(_OWN_TIME, line, "comput", "fwd", "forward", "gpu")
    return _seconds(match) if match else None


def throughput(line: str) -> float | None:
    """In the line's own unit: good only beside other lines of the same job."""
    match = re.search(_THROUGHPUT, _THOUSANDS.sub("", line), re.IGNORECASE)
    return float(match["value"]) or None if match else None


@_remembered
def batch_size(line: str) -> int | None:
    match = _search(_BATCH, line, "batch", "gbs")
    return int(match[1]) if match else None


def bar(line: str) -> Bar | None:
    if not (match := _BAR.search(line)):
        return None
    done, total, hours, minutes, seconds = (int(group or 0) for group in match.groups())
    return Bar(done, total, 3600 * hours + 60 * minutes + seconds)


@_remembered
def is_evaluation(line: str) -> bool:
    """Whether the line counts the batches of an evaluation or of preparing data, and no training steps."""
    label = re.split(r"\||(?i:\b(?:step|iter|iteration)[ :=]+\d|loss)", line, maxsplit=1)[0]
    return bool(_EVALUATION.search(label)) and not _TRAINING.search(label)


def _search(pattern: str, line: str, *words: str) -> re.Match[str] | None:
    """In any case. Every match holds one of the words, which are far quicker to rule out."""
    return re.search(pattern, line, re.IGNORECASE) if any(map(line.lower().__contains__, words)) else None


def _seconds(match: re.Match[str]) -> float | None:
    in_milliseconds = "ms" in (unit.lower() for unit in match.groupdict().values() if unit)
    return float(match["value"]) / (1000 if in_milliseconds else 1) or None
