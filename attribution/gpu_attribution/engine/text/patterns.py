r"""Compiles and analyses regular expressions. It defines two ideas that extraction rests on.

A pattern's *triggers* are fixed texts, one of which is in every match. `(?:CUDA|HIP) error: (?P<message>.+)` has the
triggers `CUDA error: ` and `HIP error: `. Hyperscan searches a log for the triggers alone, and `re` runs only on the
lines that hold one. Triggers compile in milliseconds, and `re` alone defines what a pattern means.

A line's *shape* is the line with every digit replaced by 0: `rank 17 failed` has the shape `rank 00 failed`. Most logs
have few shapes, so what is learnt about a line is cached by shape. Digits in a trigger become `\d`, so that all lines
of one shape hold the same triggers.
"""

import re
from collections.abc import Iterator
from functools import cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

# `line.translate(MASK_DIGITS)` is the line's shape.
MASK_DIGITS = bytes.maketrans(b"123456789", b"000000000")
MAX_CACHED_SHAPES = 20_000
MIN_TRIGGER_BYTES = 3

_MAX_ALTERNATIVES = 48
# Beyond this length, a longer trigger is no more selective.
_MAX_USEFUL_BYTES = 24
# Hyperscan looks for a text by its last bytes, and is slowed by every line that holds those. So a trigger that ends
# in common words is trimmed, though not below the minimum length.
_TAIL_BYTES, _MIN_TRIMMED_BYTES = 8, 10
_COMMON_IN_TRAINING_LOGS = (
    b" iteration  iterations: Warning: WARNING: learning rate: samples: elapsed time: throughput: NCCL INFO "
)
_ZERO, _NINE = b"09"
_NAMED_GROUP = re.compile(r"\(\?P<\w+>")

# A fixed text, and whether its case is ignored.
Text = tuple[bytes, bool]
# A sequence of (operation, argument) pairs from the private parser of `re`.
Nodes = Any
_EMPTY: Text = (b"", False)


@cache
def compiled(pattern: str) -> re.Pattern[bytes]:
    return re.compile(pattern.encode(), re.MULTILINE)


def without_group_names(pattern: str) -> str:
    return _NAMED_GROUP.sub("(?:", pattern)


@cache
def compile_any(patterns: tuple[str, ...]) -> re.Pattern[bytes]:
    """Compiles several patterns as one. `matched_index` tells which of them matched."""
    return compiled("|".join(f"(?P<p{index}>{without_group_names(each)})" for index, each in enumerate(patterns)))


def matched_index(match: re.Match[bytes]) -> int:
    return int((match.lastgroup or "").removeprefix("p"))


def group_spans(match: re.Match[bytes]) -> dict[str, slice]:
    """Where each named group that matched any text lies."""
    return {name: slice(*match.span(name)) for name, text in match.groupdict().items() if text}


def find_triggers(pattern: str) -> tuple[str, ...]:
    """The pattern's triggers, as Hyperscan expressions. Empty if it has too little fixed text."""
    triggers = {
        ("(?i)" if caseless else "") + "".join(map(_escape_byte, _trim_common_tail(text)))
        for text, caseless in required_texts(pattern)
    }
    return tuple(sorted(triggers))


@cache
def required_texts(pattern: str) -> frozenset[Text]:
    """Fixed texts, one of which is in every match. Empty if the pattern has too little fixed text."""
    parsed = _parser.parse(pattern.encode())
    texts = _required_in_sequence(parsed, bool(parsed.state.flags & re.IGNORECASE))
    return frozenset(texts if _shortest(texts) >= MIN_TRIGGER_BYTES else ())


def tests_digits(pattern: str) -> bool:
    """Whether the pattern can match one line and not another of the same shape."""
    for operation, argument in _walk(_parser.parse(pattern.encode())):
        names_a_digit = operation in ("LITERAL", "NOT_LITERAL") and _ZERO <= argument <= _NINE
        splits_digits = operation == "RANGE" and (_ZERO < argument[0] <= _NINE or _ZERO <= argument[1] < _NINE)
        if names_a_digit or splits_digits or operation == "GROUPREF":
            return True
    return False


def _walk(nodes: Nodes) -> Iterator[tuple[str, Any]]:
    for node in nodes:
        if isinstance(node, tuple) and len(node) == 2 and hasattr(node[0], "name"):
            yield node[0].name, node[1]
        if isinstance(node, tuple | list | _parser.SubPattern):
            yield from _walk(node)


def _trim_common_tail(text: bytes) -> bytes:
    starts = (text[:length] for length in range(len(text), _MIN_TRIMMED_BYTES - 1, -1))
    return next((start for start in starts if start[-_TAIL_BYTES:] not in _COMMON_IN_TRAINING_LOGS), text)


def _escape_byte(byte: int) -> str:
    if _ZERO <= byte <= _NINE:
        return r"\d"
    return chr(byte) if bytes([byte]).isalpha() else f"\\x{byte:02x}"


def _shortest(texts: set[Text]) -> int:
    return min((len(text) for text, _ in texts), default=0)


def _required_in_sequence(nodes: Nodes, caseless: bool) -> set[Text]:
    """Each run of fixed nodes gives a set of required texts. Returns the set whose shortest text is the longest."""
    choices: list[set[Text]] = []
    run = {_EMPTY}
    for operation, argument in nodes:
        texts = _expand_node(operation.name, argument, caseless)
        if texts is None:
            choices += [run, _required_in_node(operation.name, argument, caseless)]
            run = {_EMPTY}
        elif len(run) * len(texts) > _MAX_ALTERNATIVES:
            choices.append(run)
            run = texts
        else:
            if len(texts) > 1:
                choices.append(run)
            run = _concatenate(run, texts)
    return max([*choices, run], key=lambda texts: (min(_shortest(texts), _MAX_USEFUL_BYTES), -len(texts)))


def _required_in_node(operation: str, argument: Any, caseless: bool) -> set[Text]:
    if operation == "SUBPATTERN":
        return _required_in_sequence(argument[3], caseless or bool(argument[1] & re.IGNORECASE))
    if operation == "BRANCH":
        return {text for branch in argument[1] for text in _required_in_sequence(branch, caseless)}
    if operation.endswith("_REPEAT") and argument[0] >= 1:
        return _required_in_sequence(argument[2], caseless)
    return {_EMPTY}


def _expand_node(operation: str, argument: Any, caseless: bool) -> set[Text] | None:
    """Every text that one node can match, or None if there are too many."""
    if operation == "LITERAL":
        return {(bytes([argument]), caseless)}
    if operation == "AT" and argument.name == "AT_END":
        return {(b"\n", False), (b"\r", False)}
    if operation in ("AT", "ASSERT", "ASSERT_NOT"):
        return {_EMPTY}
    if operation == "IN" and len(argument) <= 4 and all(kind.name == "LITERAL" for kind, _ in argument):
        return {(bytes([byte]), caseless) for _, byte in argument}
    if operation == "SUBPATTERN":
        return _expand_branches([argument[3]], caseless or bool(argument[1] & re.IGNORECASE))
    if operation == "BRANCH":
        return _expand_branches(argument[1], caseless)
    if operation.endswith("_REPEAT") and argument[:2] == (0, 1):
        return _expand_branches([argument[2], []], caseless)
    return None


def _expand_branches(branches: list[Nodes], caseless: bool) -> set[Text] | None:
    expanded: set[Text] = set()
    for branch in branches:
        run = {_EMPTY}
        for operation, argument in branch:
            texts = _expand_node(operation.name, argument, caseless)
            if texts is None or len(run) * len(texts) > _MAX_ALTERNATIVES:
                return None
            run = _concatenate(run, texts)
        expanded |= run
    return expanded


def _concatenate(heads: set[Text], tails: set[Text]) -> set[Text]:
    return {(head + tail, first or second) for head, first in heads for tail, second in tails}
