"""Reads the value that follows a name or an option, and tells a secret from a placeholder, a path or a word."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpu_attribution.engine.text.secrets import QUOTE, Span

# A value is judged by this much of its start, so that a line full of names takes linear time.
_JUDGED_LENGTH = 200
_OPENING = re.compile(rf"(?:[bru$]|SecretStr\()?({QUOTE})")
# A bare value ends before the next setting of a list, and at "|", which separates the fields of sacct.
_BARE = re.compile(r"""(?:[^\s"'`\\|&;,<]|[&;,](?![\w. -]{1,40}=|[\s"'\\])|<(?!/)|\\(?![nrt"'\\]))*+""", re.ASCII)
_QUOTED = {
    "'": re.compile(r"""(?:[^'\\\r\n]|\\[^\r\n]|'\\''|'"'"')*+"""),
    '"': re.compile(r'(?:[^"\\\r\n]|\\[^\r\n])*+'),
}
_IN_ESCAPED_QUOTES = re.compile(r"""(?:[^"'\\\r\n]|\\{1,3}+[^"'\r\n])*+""")
_PLACEHOLDER = re.compile(
    r"(?i:none|null|nil|true|false|yes|no|on|off|unset|undefined|\[?(?:redacted|masked|hidden|filtered)\]?|\(null\)?)"
    r"|[*.?=-]*|\d{1,3}|<[^>]*>?|\$[A-Z_][A-Z\d_]*|\$[a-z_]+|\$[({].*|\{[\w.]*\}?|\{\{.*|%s|[\[({>]|\[masked\].*"
)
_CODE = re.compile(r"[a-z_.]+[(\[].*|(?:self|args|cfg|config|os|settings|opts?)\.[\w.]+|str")
_PATH = re.compile(r"(?:~|\.{1,2}|\$\w+)?/.*|[a-z\d]+://.*|[\w./-]+\.(?:pem|key|crt|json|txt|ya?ml|pub)")
_BASE64_KEY = re.compile(r"(?=.*[A-Z])(?=.*\d)[A-Za-z\d+/]{40,}=*")
_RUN = re.compile(r"[A-Za-z\d]{12,}")
_WORDS = re.compile(r"(?:[A-Z]*+[a-z]{2,20}+)++[A-Z]{0,5}")
_USER_NAME = re.compile(r"[A-Za-z._-]{0,19}\d{0,6}|[${<\[*].*")
_UUID = re.compile(r"[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}")


class Value(NamedTuple):
    """The value that starts at `source[start]`."""

    source: str
    start: int
    # The first _JUDGED_LENGTH characters of the value, without quotes.
    text: str
    # The opening quote; empty for a bare value.
    quote: str

    @property
    def span(self) -> Span:
        if len(self.text) < _JUDGED_LENGTH - 10:
            return self.start, self.start + len(self.text)
        return self.start, _value_end(self.source, self.start, self.quote, None)

    @property
    def is_literal(self) -> bool:
        """Whether this is a real value, and not empty, a placeholder, a variable, a mask or source code."""
        if self.quote:  # in `input("Password: ")`, the quote closes a string
            return not (_PLACEHOLDER.fullmatch(self.text) or self.text.startswith((" ", ")", ",", "]", "}")))
        return not (_PLACEHOLDER.fullmatch(self.text) or _CODE.fullmatch(self.text))

    @property
    def is_path(self) -> bool:
        return bool(_PATH.fullmatch(self.text)) and not _BASE64_KEY.fullmatch(self.text)


def value_at(text: str, position: int) -> Value:
    opening = _OPENING.match(text, position)
    return quoted_at(text, opening.end(), opening[1]) if opening else quoted_at(text, position, "")


def quoted_at(text: str, start: int, quote: str) -> Value:
    return Value(text, start, text[start : _value_end(text, start, quote, _JUDGED_LENGTH)], quote)


def _value_end(text: str, start: int, quote: str, limit: int | None) -> int:
    pattern = _QUOTED.get(quote, _IN_ESCAPED_QUOTES) if quote else _BARE
    found = pattern.match(text, start, start + limit if limit else len(text))
    value = found[0] if found else ""
    return start + len(value if quote or value.endswith("[masked]") else value.rstrip(",;)]}"))


def is_random(text: str, length: int = 12) -> bool:
    """Whether the text holds `length` letters and digits in a row that are neither a number nor words."""
    return any(len(run) >= length and not (run.isdigit() or _WORDS.fullmatch(run)) for run in _RUN.findall(text))


def is_generated(text: str) -> bool:
    return is_random(text) or bool(_UUID.fullmatch(text))


def user_and_password(text: str, start: int, end: int) -> Iterator[Span]:
    """Yields the password in `user:password`, and the user too if that is a token."""
    user, _, password = text[start:end].partition(":")
    is_user_name = password or "@" in user or "%40" in user or _USER_NAME.fullmatch(user)
    if is_generated(user) or not is_user_name:
        yield start, start + len(user)
    if password and not re.fullmatch(r"\*+|\$[A-Z_]+|\$[({].*|\{\w*\}|<\w+>", password):
        yield end - len(password), end


def line_before(text: str, position: int, limit: int) -> str:
    return text[max(0, position - limit) : position].rpartition("\n")[2]
