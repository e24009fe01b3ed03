"""Builds PromQL, with names and values quoted so that they are never read as syntax."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from gpu_attribution.blueprint.core.logql import escape_regex
from gpu_attribution.engine.model.hosts import short_name

_MAX_LISTED_NODES = 64


def literal(text: str) -> str:
    """Quotes a string. PromQL accepts JSON's escapes."""
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False)


def equal_to(labels: Mapping[str, str]) -> list[str]:
    return [f"{label}={literal(value)}" for label, value in sorted(labels.items())]


def one_of(label: str, values: Iterable[str]) -> str:
    return f"{label}=~{literal('|'.join(map(escape_regex, sorted(set(values)))))}"


def any_node(nodes: Iterable[str]) -> str:
    """A quoted regular expression for these nodes, in any case, with or without a domain and a port."""
    names = sorted({short_name(node).lower() for node in nodes})
    choice = "|".join(map(escape_regex, names)) if len(names) <= _MAX_LISTED_NODES else _factored(names)
    return literal(rf"(?i:{choice})(?:\.[^:]*)?(?::\d+)?")


def selector(matchers: Iterable[str], seconds: float, offset: float = 0) -> str:
    """Selects the raw samples of a range that ends `offset` seconds before the time of the query."""
    shift = f" offset {int(offset)}s" if offset >= 1 else ""
    return f"{{{','.join(matchers)}}}[{max(1, math.ceil(seconds))}s]{shift}"


def labelled(expression: str, labels: Mapping[str, str]) -> str:
    """Adds labels to a result, since functions drop a metric's name and `or` merges results with equal labels."""
    for label, value in labels.items():
        expression = f'label_replace({expression}\n, "{label}", {literal(value.replace("$", "$$"))}, "", "")'
    return expression


def _factored(names: Iterable[str]) -> str:
    """A regular expression that shares the names' common beginnings and ends, so that thousands fit on a line."""
    rests: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        rests[name[:1]].append(name[1:])
    heads: defaultdict[str, list[str]] = defaultdict(list)
    for head, endings in rests.items():
        if head:
            heads[_factored(endings)].append(head)
    choices = [_any_character(characters) + rest for rest, characters in heads.items()]
    if "" in rests:
        choices.append("")
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"


def _any_character(characters: list[str]) -> str:
    if len(characters) == 1:
        return escape_regex(characters[0])
    return "[" + escape_regex("".join(characters)).replace("-", r"\-") + "]"
