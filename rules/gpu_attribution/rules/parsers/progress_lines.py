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
# What comes before a bar, a step's number or a loss says what the line counts.
_END_OF_LABEL = re.compile(r"%\||\| *\d+/\d+ \[|(?i:\b(?:step|iter|iteration)[ :=]+\d|loss)")
# A measure of an evaluation with its value, such as `"validation_step_time": 0.7` or `val loss 2.1`.
_EVALUATION_METRIC = re.compile(
    r"(?i)(?<![a-z/.])(?:eval(?:uation)?|val(?:id(?:ation)?)?|test)(?:[_/-][\w/@-]{0,60}?| | step )"
    r"""(?:loss|time|timing|throughput|acc|ppl|per_sec)\w{0,20}(?: in s| ?\(m?s\))?["']? ?[:= ] *\d[\d.]*(?: ?ms)?"""
)
# That, or a checkpoint's name, which often holds a step and a loss.
_OTHER_FIELD = re.compile(rf"{_EVALUATION_METRIC.pattern}|(?<!\S)\S+\.(?:ckpt|pth?|safetensors)\b")
_TRAINING_METRIC = re.compile(r"(?i)loss|train_|train/|\blr\b|learning.rate|grad.norm")
# A bar that is labelled with another activity, such as "Writing model shards" or "Generating".
_OTHER_ACTIVITY = re.compile(r"(?i)(?<![\w./-])(?!runn|learn|fitt|optimi|distill)[a-z]{2,20}ing\b(?<!warning)")
_ABOUT_TRAINING = re.compile(r"(?i)train(?! split)|tuning|epoch|loss")
_SETTING = re.compile(r"""[=:] ?(?:None|False|True),""")
_MAX_SETTINGS = 4


class ProgressBar(NamedTuple):
    done: int
    total: int
    elapsed: int


_MASK_DIGITS = str.maketrans("023456789", "1" * 9)
# Several checks parse the same few hundred lines.
_cached = lru_cache(maxsize=2048)


@_cached
def step_seconds(line: str) -> float | None:
    """The step time that the line gives, as a field or as a rate such as `1.2it/s`."""
    line = _without_evaluation(line)
    for pattern in (*_STEP_TIMES, _PER_STEP):
        if match := re.search(pattern, line, re.IGNORECASE):
            return _to_seconds(match)
    rate = re.search(_RATE, line)
    return 1 / float(rate["value"]) if rate and float(rate["value"]) else None


def has_step_time_field(line: str) -> bool:
    line = _without_evaluation(line)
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


def is_other_work(line: str) -> bool:
    """Whether the line reports on evaluation, checkpointing or data preparation, rather than on a training step."""
    return _shape_is_other_work(line.translate(_MASK_DIGITS))


@_cached
def _shape_is_other_work(line: str) -> bool:
    label = _END_OF_LABEL.split(line, maxsplit=1)[0]
    # A logger's name comes before the message, so the last such word decides.
    if _EVALUATION.search(_TRAINING.split(label)[-1]):
        return True
    if progress_bar(line):
        return bool(_OTHER_ACTIVITY.search(label)) and not _ABOUT_TRAINING.search(line)
    rest, count = _OTHER_FIELD.subn("", line)
    return bool(count) and not _TRAINING_METRIC.search(rest) and not has_step_time_field(rest)


def is_list_of_settings(line: str) -> bool:
    """A program's arguments may hold `train_iters=1000` and `lr=0.1`, which read like a step."""
    return len(_SETTING.findall(line)) > _MAX_SETTINGS


def _without_evaluation(line: str) -> str:
    lowered = line.lower()
    return _EVALUATION_METRIC.sub("", line) if "val" in lowered or "test" in lowered else line


def _search(pattern: str, line: str, *words: str) -> re.Match[str] | None:
    """Searches without regard to case. Every match contains one of `words`, which are much quicker to look for."""
    return re.search(pattern, line, re.IGNORECASE) if any(map(line.lower().__contains__, words)) else None


def _to_seconds(match: re.Match[str]) -> float | None:
    in_milliseconds = "ms" in (unit.lower() for unit in match.groupdict().values() if unit)
    return float(match["value"]) / (1000 if in_milliseconds else 1) or None
