"""Folds log lines that differ only in their variable parts, and drafts a signature for them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import tomli_w

from gpu_attribution.engine import cache
from gpu_attribution.engine.text.masking import MASK
from gpu_attribution.engine.text.patterns import MIN_TRIGGER_BYTES
from gpu_attribution.rules.parsers.prefixes import split_prefix

ANY = "<*>"
NO_CAUSE_YET = "FILL-IN"

_LONGEST_LINE, _MOST_PARTS = 400, 16
_VARIABLE = re.compile(
    rf"{re.escape(MASK)}|\ufffd+"
    r"""|(?<!\w)'[^']{0,200}'(?!\w)|"[^"]{0,200}\""""
    r"""|(?:\b[a-z]\w*:/|(?<![\w/])[.~]{0,2})/[^\s,;'"()\[\]]*[^\s,;:.'"()\[\]]"""
    r"|(?<![\w.-])(?=(?:\w+[.:-])*?\w*?\d)\w+(?:[.:-]\w+)*"
)
# The name of an exception tells one failure from another, digits and all.
_IS_A_NAME = re.compile(r"[\w.]*(?:Error|Exception)")


class Shape(NamedTuple):
    # The fixed text, with a variable part between each two.
    parts: tuple[str, ...]
    of_a_node: bool

    def __str__(self) -> str:
        return ANY.join(self.parts)


def shape_of(line: str) -> Shape:
    prefix, text = split_prefix(line)
    if len(text) > _LONGEST_LINE or text.endswith(" ..."):
        text = text[:_LONGEST_LINE].removesuffix(" ...").rpartition(" ")[0] or text[:_LONGEST_LINE]
    text = " ".join(text.replace("\0", "\ufffd").split())
    marked = _VARIABLE.sub(lambda match: match[0] if _IS_A_NAME.fullmatch(match[0]) else "\0", text)
    # A list is one variable part, however long it is.
    parts = re.split(r"\0(?:[ ,;/]*\0)*", marked)
    return Shape(tuple(parts[:_MOST_PARTS]), prefix.of_kernel)


def signature_for(shape: Shape, examples: Sequence[str], cause: str | None) -> str | None:
    """As TOML. None if too little of the lines is fixed to find them by."""
    words = re.findall(r"[A-Za-z]{2,}", " ".join(shape.parts))
    if max(map(len, " ".join(shape.parts).split()), default=0) < MIN_TRIGGER_BYTES or not words:
        return None
    parts = [part for part in shape.parts if part.strip()]
    spaces = r"\s+" if any(re.search(r"\s\s|\t", each) for each in examples) else " "
    pattern = ".+?".join(spaces.join(map(_escaped, part.split())) for part in parts)
    signature = {
        "id": f"site-{'-'.join(words[:5]).lower()[:50]}-{cache.digest(repr(shape).encode())[:4]}",
        "pattern": pattern,
        "role": "cause",
        "cause": cause or NO_CAUSE_YET,
        **({"log": "node"} if shape.of_a_node else {}),
        "summary": "...".join(shape.parts)[:160].replace("{", "{{").replace("}", "}}"),
        "matches": list(examples),
    }
    return f"[[signature]]\n{tomli_w.dumps(signature)}"


def _escaped(word: str) -> str:
    return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", word)
