"""The part of LogQL that is needed: parsing a stream selector, and quoting text so that it is never read as syntax."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

LABEL_NAME = r"[A-Za-z_][A-Za-z0-9_]*"

_STRING = r'`[^`]*`|"(?:[^"\\\n]|\\[abfnrtv\\"]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4})*"'
_MATCHER = re.compile(rf"\s*({LABEL_NAME})\s*(=~|!~|!=|=)\s*({_STRING})\s*(?:,|$)")
# Quoted text, escapes and classes come first, because nothing inside them is syntax.
_REGEX_TOKEN = re.compile(r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|\(\?<?[=!]|\.\*|.", re.DOTALL)
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")
_NOT_RE2 = re.compile(r"\(\?<?[=!]|\\[1-9]")


class LabelMatcher(NamedTuple):
    label: str
    operator: str
    # The value as LogQL writes it, with its quotes.
    literal: str

    def __str__(self) -> str:
        return "".join(self)

    @property
    def narrows(self) -> bool:
        """Whether the matcher requires a non-empty value. Loki refuses a selector with no such matcher."""
        return self.operator in ("=", "=~") and self.literal[1:-1] not in ("", ".*")


def parse_selector(selector: str) -> list[LabelMatcher]:
    text = selector.strip()
    rest, matchers = text[1:-1].strip(), []
    while rest and (match := _MATCHER.match(rest)):
        matchers.append(LabelMatcher(*match.groups()))
        rest = rest[match.end() :]
    if rest or not (text.startswith("{") and text.endswith("}")):
        raise ValueError(
            'should be label matchers in braces, such as {job="syslog"}; '
            "put a regex with backslashes in backticks, and a line filter in `line_regex`"
        )
    return matchers


def quote(text: str) -> str:
    return f"`{text}`" if text.isprintable() and "`" not in text else json.dumps(text, ensure_ascii=False)


def escape_regex(text: str) -> str:
    """Escapes text for RE2, which both Loki and Prometheus use."""
    return _SPECIAL.sub(r"\\\g<0>", text)


def any_of(texts: Iterable[str]) -> str:
    """An RE2 group that matches exactly these texts."""
    return "(?:" + "|".join(map(escape_regex, sorted(set(texts)))) + ")"


def check_line_regex(regex: str) -> str:
    """Returns the regex, or raises ValueError if Loki would refuse it."""
    tokens = _REGEX_TOKEN.findall(regex)
    if unsupported := next(filter(_NOT_RE2.fullmatch, tokens), None):
        raise ValueError(f"holds {unsupported}, but Loki's regexes (RE2) have no lookaround and no backreferences")
    if tokens.count("(") != tokens.count(")") or "[" in tokens or "\\" in tokens:
        raise ValueError("has an unmatched bracket, or ends in a backslash")
    return regex


def line_filter(regex: str) -> str:
    """A line filter, with `.*` spelled `[^\\n]*`: Loki optimises `text.*(a|b)` into a filter that misses lines."""
    return "|~ " + quote("".join(r"[^\n]*" if token == ".*" else token for token in _REGEX_TOKEN.findall(regex)))
