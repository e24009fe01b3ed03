"""Finds secrets by the name before them: settings, variables, long options, headers and netrc entries."""

import re
from collections.abc import Iterator

from gpu_attribution.engine.text.secrets import LINE_BREAK, NAME_SUFFIX, NEXT_ARGUMENT, QUOTE, SECRET_NAME, Span
from gpu_attribution.engine.text.secrets.values import Value, is_generated, is_random, line_before, quoted_at, value_at

_NAME = re.compile(
    rf"(?P<word>{SECRET_NAME}){NAME_SUFFIX}"
    # As in `a = b`, `"a": b`, `env["a"] = b`, Megatron's `a ..... b` and `<a>b</a>`.
    rf"(?:(?P<assigned>(?:{QUOTE}\]?)?(?:[ \t]{{0,40}}(?:=>|:=|=(?!=)|:(?!:))|[ ]\.{{3,80}}(?= )|>(?=\S))[ \t]{{0,40}})"
    # As in a container's list of variables, or a YAML block.
    rf"|(?P<listed>(?:{QUOTE})?,?(?: |{LINE_BREAK})?(?:{QUOTE})?value(?:{QUOTE})?: ?)"
    rf"|(?P<next>(?<=password) is:? |{NEXT_ARGUMENT}))(?P<block>[|>]-?{LINE_BREAK})?",
    re.ASCII | re.IGNORECASE,
)
_QUOTED_ASSIGNMENT = re.compile(r" '[A-Z\d_]+=$")
_QUALIFIER = re.compile(r"[\w.-]*+", re.ASCII)
_PASSWORD = re.compile(
    r"(?i:pass(?:word|wd|phrase)|secret|(?:^|[_.-]|db|mysql)pwd|[_.-]pw"
    r"|(?:db|sql|pg|postgres|redis|smtp|mail|ftp|ssh|admin|root|user|proxy|registry|docker|auth)[_.-]?pass)$"
    r"|[A-Z\d]_PASS$|^--pass$|[a-z]Pwd$"
)
_CREDENTIAL = re.compile(
    r"(?:api|access|secret|private|account|auth|license|wandb|ngc|encryption|signing|master|subscription)[_.-]?key$"
    r"|(?:^-*|api|access|auth|refresh|session|security|bearer|private|hf|hub|face|git(?:hub|lab)?|vault)[_.-]?token$",
    re.IGNORECASE,
)
_VARIABLE = re.compile(r"(?:^|[A-Z\d]_)(?:KEY|TOKEN|PAT|JWT|CREDENTIALS?|CREDS)$")
# These name keys of tables and caches, and a tokenizer's tokens.
_HARMLESS_NAME = re.compile(
    r"(?:^|[_.-])(?:(?:sort|primary|foreign|partition|group|index|cache|hash|dict|json|data|text|label|input|output"
    r"|target|prompt|metric|monitor|missing|unexpected|store|rdzv|object|s3|topology|public|pub|host|p|q|r|l)[_.-]?key"
    r"|(?:[be]o[sdt]|pad|unk|sep|cls|mask|stop|start|end|image|special|next|per|first)[_.-]?token)$",
    re.IGNORECASE,
)
_MESSAGE_WORD = re.compile(
    r"(?:required|expired|incorrect|invalid|missing|empty|changed|updated|accepted|failed|denied|mismatch|reset|set"
    r"|unauthorized|forbidden|timeout|error|prompt|authentication|is|for|not|and|or|to|was|must)[.:!]?",
    re.IGNORECASE,
)
_LINE_END = re.compile(r"[ \t\r]{0,40}(?:\n|$|#|\\n)")
_NETRC_BEFORE = re.compile(r"(?:^|[\s\"']|\\n)(?:machine|login|account)[ \t]+\S+(?:\s|\\[nt])+$")
_LINE_START = re.compile(r"(?:^|[:\]] |\\n)[ \t]*$")

_AUTHORIZATION = re.compile(
    rf"authorization(?:{QUOTE}\]?)?[ \t]{{0,4}}[:=,][ \t]{{0,4}}(?:b?{QUOTE})?"
    r"(?P<scheme>(?:basic|bearer|token|negotiate|ntlm|api-?key|key|oauth) )?(?P<secret>[\w+/.~=:-]{4,})",
    re.ASCII | re.IGNORECASE,
)
_COOKIE = re.compile(
    rf"(?:cookies?(?:{QUOTE}\]?)?[ \t]{{0,4}}[:=]|cookie{QUOTE},|<cookie(?= ))[ \t]{{0,4}}(?:\[?b?{QUOTE})?"
    r"""(?:(?P<table>\{[^{}\n]{1,4000})"""
    r"""|(?P<header>[\w.%$-]{1,100}=(?:(?<==)"[^"\s,]{1,4000}"|[^\s"'\\|;]|; ?"""
    # The spaces in a date of expiry.
    r"|(?<=,) |(?<=\w) (?=\d|\w{3} \d|GMT))*+)"
    r"|(?P<bare>(?!0x)[\w%+/.-]{12,}+))",
    re.ASCII | re.IGNORECASE,
)
_VALUE_IN_A_TABLE = re.compile(rf": ?{QUOTE}([^\"'\\]+)")
_NEXT_COOKIE = re.compile(r"""["'], ?["']([\w.%$-]{1,100}=[^"'\n]*+)(?=["'][,\]])""")
_COOKIE_FILE = re.compile(r"\t(?:TRUE|FALSE)\t\d{1,12}\t[^\t\n]{1,100}\t(\S+)")


def find_settings(text: str) -> Iterator[Span]:
    position = 0
    while found := _NAME.search(text, position):
        value, position = value_at(text, found.end()), found.end("word")
        if value.is_literal and _is_secret(found, value):
            # A shell's trace quotes the whole of 'NAME=two words'.
            if not value.quote and _QUOTED_ASSIGNMENT.search(line_before(text, found.end(), 100)):
                value = quoted_at(text, found.end(), "'")
            start, position = value.span
            yield start, position


def _is_secret(found: re.Match[str], value: Value) -> bool:
    """Judges the value after a match of `_NAME`. The vaguer the name, the more the value must look like a secret."""
    before = line_before(found.string, found.start(), 300)
    word, text = found["word"], value.text
    name = _full_name(before, word)
    if not value.quote and text.lower() in (name.lower(), word.lower()):
        return False
    if _HARMLESS_NAME.search(name):
        is_variable = name.isupper() and bool(found["assigned"]) and not name.startswith(("CACHE", "PUB"))
        return is_variable and _mixes_letters_and_digits(value)
    if found["next"]:
        if not name.startswith("--") or name.startswith("--no-"):
            return _is_secret_after_space(name, before, value)
        if text.startswith("-"):
            return False
    # After a colon comes a value in YAML, but the rest of a sentence in a message.
    may_be_prose = (found["assigned"] or "").strip() == ":" and not value.quote
    if _PASSWORD.search(name):
        return _is_password(name, value, may_be_prose)
    if value.is_path:
        return False
    if _VARIABLE.search(name) and not may_be_prose:
        return True
    if _CREDENTIAL.search(name) or _VARIABLE.search(name):
        if name.lower() == "token":  # which may be a parser's or a tokenizer's
            return len(text) >= 12 and _is_unlike_a_word(text)
        return len(text) >= 6 and (not may_be_prose or _is_unlike_a_word(text) or _is_last_word(value))
    if name.lower() == word.lower() == "key":
        is_token = is_random(text, 20) or (before.endswith("login(") and is_generated(text))
        return is_token and not re.search(r"[/. ]", text)
    looks_generated = is_generated(text) and " " not in text
    if name.lower() == "pass" or name.lower().endswith(("_key", "-key")):
        return looks_generated or _mixes_letters_and_digits(value)
    ends_another_word = name[: -len(word)][-1:].islower() and word.islower()  # as "pat" does in "compat"
    return looks_generated and not ends_another_word and word.lower() != "pass"


def _full_name(before: str, word: str) -> str:
    """The whole of a name such as `WANDB_API_KEY`, given its last word and the text before that."""
    backwards = _QUALIFIER.match(before[:-60:-1])
    qualifier = backwards[0][::-1] if backwards else ""
    # After a backslash, the first letter is that of an escaped line end.
    name = qualifier + word
    return name[1:] if before.endswith("\\" + qualifier) else name


def _is_password(name: str, value: Value, may_be_prose: bool) -> bool:
    if value.is_path and not name.lower().endswith("password"):
        return False
    if not may_be_prose:
        return True
    if value.text.startswith("/") and name.islower():
        return False
    return _is_unlike_a_word(value.text) or _is_last_word(value)


def _is_secret_after_space(name: str, before: str, value: Value) -> bool:
    """Judges a value that only a space separates from its name, as in netrc and in `aws configure set`."""
    if name.lower() in ("password", "passwd"):
        if _MESSAGE_WORD.fullmatch(value.text) or value.is_path:
            return False
        is_alone = bool(_LINE_START.search(before)) and _is_last_word(value)
        is_quoted = bool(value.quote) and not before.endswith(("'", '"'))
        return is_alone or is_quoted or bool(_NETRC_BEFORE.search(before)) or _is_unlike_a_word(value.text)
    if _PASSWORD.search(name) and name.lower() != "secret":  # which Kubernetes follows with a secret's name
        return _mixes_letters_and_digits(value)
    names_a_token = name.lower() == "bearer" or bool(_CREDENTIAL.search(name) or _VARIABLE.search(name))
    return names_a_token and len(value.text) >= 12 and is_generated(value.text) and not value.is_path


def _mixes_letters_and_digits(value: Value) -> bool:
    """Names such as layer_12.weight, and numbers such as 12ms or 0x7f, do not count."""
    word = re.fullmatch(r"(?!0x|[\d.]+[a-z]{0,3}$)[^\s/._]{7,}", value.text)
    return bool(word and re.search(r"\d", value.text) and re.search("[A-Za-z]", value.text))


def _is_unlike_a_word(text: str) -> bool:
    return len(text) >= 4 and bool(re.search(r"[\d!@#$%^&*+]", text) or is_random(text))


def _is_last_word(value: Value) -> bool:
    ends_the_line = _LINE_END.match(value.source, value.start + len(value.text) + len(value.quote))
    return bool(ends_the_line) and not _MESSAGE_WORD.fullmatch(value.text)


def find_authorizations(text: str) -> Iterator[Span]:
    for found in _AUTHORIZATION.finditer(text):
        if found["scheme"] or is_generated(found["secret"]):
            yield found.span("secret")


def find_cookies(text: str) -> Iterator[Span]:
    for found in _COOKIE.finditer(text):
        if found["table"]:
            yield from (each.span(1) for each in _VALUE_IN_A_TABLE.finditer(text, *found.span("table")))
        elif found["header"]:
            yield found.span("header")
            position = found.end("header")
            while more := _NEXT_COOKIE.match(text, position):
                yield more.span(1)
                position = more.end(1)
        elif is_generated(found["bare"]) and not found["bare"].startswith("/"):
            yield found.span("bare")
    yield from (found.span(1) for found in _COOKIE_FILE.finditer(text))
