"""Makes, from a pattern itself, the lines on which it is likeliest to backtrack."""

import re
from collections.abc import Iterator
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.model.signature_search import search

# An ordinary line. Only a pattern whose time grows very steeply is slow on one.
ORDINARY_LINE_BYTES = 200

_LIKELY = b"a0 A.:/-_"
_SPOILER = b"\x01"
_FEW_REPEATS = 3

Nodes = Any


def check_backtracking(signature: Signature, length: int) -> None:
    """Raises RuleError if one of a site's patterns runs out of time."""
    for pattern in filter(None, (signature.pattern, signature.traceback, signature.before, signature.after)):
        for line in hostile_lines(pattern.encode(), length):
            search(signature, pattern, line)


def hostile_lines(pattern: bytes | str, length: int, flags: int = 0) -> list[bytes]:
    """Each leads up to a repeat, goes on with what that takes or with all of itself again, and then fails to match."""
    parsed = _parser.parse(pattern, flags)
    whole = _sample(parsed)
    stems = [(b"", whole[:-1]), (b"", whole + _SPOILER)]
    for before, unit in _repeats(parsed, b""):
        stems += [(before, unit), (b"", before + unit), (whole + _SPOILER + before, unit)]
    return [
        (before + unit * (length // len(unit)))[: length - 1] + _SPOILER
        for before, unit in dict.fromkeys(stems)
        if unit
    ]


def _repeats(nodes: Nodes, before: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A text that leads up to each repeat, with each of a few that it takes."""
    for node in nodes:
        name, argument = node[0].name, node[1]
        if name.endswith("_REPEAT") and argument[1] > _FEW_REPEATS:
            yield from ((before, unit) for unit in _units(argument[2]))
        for inner in _inner(name, argument):
            yield from _repeats(inner, before)
        before += _sample([node])


def _units(nodes: Nodes) -> list[bytes]:
    if len(nodes) != 1:
        return [_sample(nodes)]
    if inner := _inner(nodes[0][0].name, nodes[0][1]):
        return [unit for each in inner for unit in _units(each)]
    return _characters(nodes[0])[:3]


def _inner(name: str, argument: Any) -> list[Nodes]:
    if name == "BRANCH":
        return list(argument[1])
    if name == "ATOMIC_GROUP":
        return [argument]
    return [argument[-1]] if name.endswith("_REPEAT") or name in ("SUBPATTERN", "ASSERT", "ASSERT_NOT") else []


def _sample(nodes: Nodes) -> bytes:
    """A short text that the nodes match, as far as that can be told from each alone."""
    parts = []
    for node in nodes:
        name, argument = node[0].name, node[1]
        if inner := _inner(name, argument):
            times = 0 if name.startswith("ASSERT") else min(argument[0], 100) if name.endswith("_REPEAT") else 1
            parts.append(_sample(inner[0])[:1000] * times)
        else:
            parts += _characters(node)[:1]
    return b"".join(parts)


def _characters(node: Any) -> list[bytes]:
    if node[0].name == "LITERAL":
        return [bytes([min(node[1], 255)])]
    if node[0].name not in ("IN", "ANY", "NOT_LITERAL"):
        return []
    one = _compiler.compile(_parser.SubPattern(_parser.State(), [node]), re.ASCII)
    return [bytes([byte]) for byte in dict.fromkeys((*_LIKELY, *range(128))) if one.match(chr(byte))]
