"""Finds the fixed text that every match of a pattern must contain.

Hyperscan looks for that text alone, which compiles in milliseconds and leaves the meaning of a pattern to `re`.
Digits in it become `\\d`, so lines that differ only in their digits always trigger the same signatures.
"""

import re
from collections.abc import Iterator
from functools import cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

MIN_TRIGGER_BYTES = 3
_MOST_SPELLINGS = 48
_LONGEST_USEFUL = 24
# Hyperscan looks for a text by its last bytes, and is slowed by every line that holds those.
_TAIL, _SHORTEST_TRIMMED = 8, 10
_IN_MOST_TRAINING_LOGS = (
    b" iteration  iterations: Warning: WARNING: learning rate: samples: elapsed time: throughput: NCCL INFO "
)

# A text, and whether its case is ignored.
Text = tuple[bytes, bool]
Nodes = Any


def find_triggers(pattern: str) -> tuple[str, ...]:
    """Hyperscan expressions, one of which is in every match; empty if the pattern has too little fixed text."""
    texts = required_texts(pattern)
    return tuple(sorted({("(?i)" if caseless else "") + _escape(_with_rare_tail(text)) for text, caseless in texts}))


@cache
def required_texts(pattern: str) -> frozenset[Text]:
    parsed = _parser.parse(pattern.encode())
    texts = _required(parsed, bool(parsed.state.flags & re.IGNORECASE))
    return frozenset(texts if _shortest(texts) >= MIN_TRIGGER_BYTES else ())


def tests_digits(pattern: str) -> bool:
    """Whether changing one digit of a line for another can change what the pattern matches."""
    for operation, argument in _walk(_parser.parse(pattern.encode())):
        if operation in ("LITERAL", "NOT_LITERAL") and 48 <= argument <= 57:
            return True
        if operation == "RANGE" and (48 < argument[0] <= 57 or 48 <= argument[1] < 57):
            return True
        if operation == "GROUPREF":
            return True
    return False


def _walk(nodes: Nodes) -> Iterator[tuple[str, Any]]:
    for node in nodes:
        if isinstance(node, tuple) and len(node) == 2 and hasattr(node[0], "name"):
            yield node[0].name, node[1]
        if isinstance(node, tuple | list | _parser.SubPattern):
            yield from _walk(node)


def _with_rare_tail(text: bytes) -> bytes:
    """The text, or a start of it if that is still telling."""
    starts = (text[:length] for length in range(len(text), _SHORTEST_TRIMMED - 1, -1))
    return next((start for start in starts if start[-_TAIL:] not in _IN_MOST_TRAINING_LOGS), text)


def _escape(text: bytes) -> str:
    return "".join(
        r"\d" if 48 <= byte <= 57 else chr(byte) if bytes([byte]).isalpha() else f"\\x{byte:02x}" for byte in text
    )


def _shortest(texts: set[Text]) -> int:
    return min((len(text) for text, _ in texts), default=0)


def _required(nodes: Nodes, caseless: bool) -> set[Text]:
    """The most telling set of texts, one of which is in every match of a sequence."""
    choices: list[set[Text]] = []
    run: set[Text] = {(b"", False)}
    for operation, argument in nodes:
        spellings = _spellings(operation.name, argument, caseless)
        if spellings is None:
            choices += [run, _required_inside(operation.name, argument, caseless)]
            run = {(b"", False)}
        elif len(run) * len(spellings) > _MOST_SPELLINGS:
            choices.append(run)
            run = spellings
        else:
            if len(spellings) > 1:
                choices.append(run)
            run = _joined(run, spellings)
    return max([*choices, run], key=lambda texts: (min(_shortest(texts), _LONGEST_USEFUL), -len(texts)))


def _required_inside(operation: str, argument: Any, caseless: bool) -> set[Text]:
    if operation == "SUBPATTERN":
        return _required(argument[3], caseless or bool(argument[1] & re.IGNORECASE))
    if operation == "BRANCH":
        return {text for branch in argument[1] for text in _required(branch, caseless)}
    if operation.endswith("_REPEAT") and argument[0] >= 1:
        return _required(argument[2], caseless)
    return {(b"", False)}


def _spellings(operation: str, argument: Any, caseless: bool) -> set[Text] | None:
    """Every text that one node can match, if they are few."""
    if operation == "LITERAL":
        return {(bytes([argument]), caseless)}
    if operation == "AT" and argument.name == "AT_END":
        return {(b"\n", False), (b"\r", False)}
    if operation in ("AT", "ASSERT", "ASSERT_NOT"):
        return {(b"", False)}
    if operation == "IN" and len(argument) <= 4 and all(kind.name == "LITERAL" for kind, _ in argument):
        return {(bytes([byte]), caseless) for _, byte in argument}
    if operation == "SUBPATTERN":
        return _spellings_of([argument[3]], caseless or bool(argument[1] & re.IGNORECASE))
    if operation == "BRANCH":
        return _spellings_of(argument[1], caseless)
    if operation.endswith("_REPEAT") and argument[:2] == (0, 1):
        return _spellings_of([argument[2], []], caseless)
    return None


def _spellings_of(branches: list[Nodes], caseless: bool) -> set[Text] | None:
    every: set[Text] = set()
    for branch in branches:
        run: set[Text] = {(b"", False)}
        for operation, argument in branch:
            spellings = _spellings(operation.name, argument, caseless)
            if spellings is None or len(run) * len(spellings) > _MOST_SPELLINGS:
                return None
            run = _joined(run, spellings)
        every |= run
    return every


def _joined(heads: set[Text], tails: set[Text]) -> set[Text]:
    return {(head + tail, first or second) for head, first in heads for tail, second in tails}


@cache
def compiled(pattern: str) -> re.Pattern[bytes]:
    return re.compile(pattern.encode(), re.MULTILINE)


# Makes a line its shape.
MASK_DIGITS = bytes.maketrans(b"123456789", b"000000000")

# Of shapes of line, in each table of them.
MAX_CACHED_SHAPES = 20_000
