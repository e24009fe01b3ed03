"""Hides tokens, keys and passwords in text that is about to be shown or stored."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

MASK = "[masked]"

_SEPARATOR = r"""\\?["']?[ \t]{0,4}(?:=|:(?!:))[ \t]{0,4}(?:b?\\?["'])?"""
# Between an option and its value, on a command line or in a printed list of arguments.
_NEXT_ARGUMENT = r"""(?: |\\?["'], ?\\?["'])"""
_NOT_YET_MASKED = r"(?!\[masked\])"
_OPAQUE = r"(?=[\w+/.~=-]*[A-Za-z])(?=[\w+/.~=-]*\d)[\w+/.~=-]{12,}"
# Each form, after the lower-cased words of which it needs one. The group `secret` is what gets hidden.
_FORMS: dict[tuple[str, ...], str] = {
    ("hf_", "ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "glsa_", "nvapi-", "xox", "wandb_v1_", "hvs."): (
        r"(?<![A-Za-z0-9])(?P<secret>(?:hf_|gh[opsu]_)(?=\w*[A-Z\d]|[a-z]{30})[A-Za-z0-9]{16,}"
        r"|(?:github_pat_|glpat-|glsa_|nvapi-|xox[abpr]-|wandb_v1_|hvs\.)[\w-]{12,})"
    ),
    ("sk-", "aiza", "ya29."): r"(?<![\w-])(?P<secret>(?:sk-(?=[\w-]*[A-Z\d])|AIza|ya29\.)[\w-]{20,})",
    ("akia", "asia"): r"\b(?P<secret>A[KS]IA[A-Z0-9]{16})\b",
    ("eyj",): r"\b(?P<secret>eyJ[\w-]{8,}(?:\.[\w-]*){0,2})",
    ("://",): rf"://[^\s/:@]{{0,200}}:(?P<secret>{_NOT_YET_MASKED}[^\s/]{{1,500}})@",
    ("hooks.slack.com",): r"hooks\.slack\.com/services/(?P<secret>[\w/]+)",
    ("bearer ",): rf"(?i:bearer) (?P<secret>{_OPAQUE})",
    ("authorization",): rf"(?i:authorization{_SEPARATOR}(?:basic|bearer|token) )(?P<secret>[\w+/.~=-]{{4,}})",
    ("signature=", "sig=", "credential="): (
        r"[?&](?i:(?:x-(?:amz|goog)-)?(?:signature|sig|credential))=(?P<secret>[\w%/+=.-]+)"
    ),
    ("passw", "secret"): (
        rf"(?i:passw(?:or)?d|secret)(?:{_SEPARATOR}(?<=[\"'])(?P<quoted>{_NOT_YET_MASKED}[^\"'\n\\]{{1,200}})"
        rf"|=(?P<secret>{_NOT_YET_MASKED}(?!None\b)[^\s\"'\\]+)"
        rf"|: (?P<spaced>{_NOT_YET_MASKED}(?=\S*[\d!@#$%]|\S+\s*(?m:$))(?!None\b)\S{{4,}}))"
    ),
    ("-passw", "-secret"): (
        rf"(?<![\w-])--(?:[a-z-]*-)?(?:passw(?:or)?d|secret){_NEXT_ARGUMENT}(?P<secret>{_NOT_YET_MASKED}[^\s'\"-][^\s'\"\\]*)"
    ),
    ("_pass=",): rf"[A-Z]_PASS=[\"']?(?P<secret>{_NOT_YET_MASKED}(?![01]\b)[^\s\"']+)",
    ("token", "key", "credential", "jwt"): (
        r"(?i:token|jwt|credentials?|(?:api|access|secret|private|account|auth|license|wandb)[_-]?key)"
        rf"(?:{_SEPARATOR}|{_NEXT_ARGUMENT})(?P<secret>(?!/){_OPAQUE})"
    ),
    ("wandb login",): r"wandb login (?:--\S+ )*(?P<secret>[\w-]{20,})",
    ("private key-----",): r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>(?:[A-Za-z0-9+/= ]|\\n){16,})",
}
_ANY_WORD = re.compile("|".join(re.escape(word) for words in _FORMS for word in words))
_ONE_SEARCH_IS_QUICKER = 1000
_KEY_BLOCK = re.compile(r"-----(BEGIN|END) [A-Z ]*PRIVATE KEY-----")
_KEY_LINE = re.compile(r"[A-Za-z0-9+/]{20,}={0,2}[ \r]*$")
_LONGEST_KEY = 200


def mask(text: str) -> str:
    lowered = text.lower()
    if len(text) < _ONE_SEARCH_IS_QUICKER and not _ANY_WORD.search(lowered):
        return text
    for words, pattern in _FORMS.items():
        if any(word in lowered for word in words):
            text = _compiled(pattern).sub(_hidden, text)
    return text


def mask_blocks(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """For a whole log, in blocks of whole lines. Every line keeps its number."""
    key_lines_left = 0
    for block in blocks:
        text = mask(block.decode("latin-1"))
        if key_lines_left or "PRIVATE KEY-----" in text:
            lines = text.split("\n")
            for index, line in enumerate(lines):
                if edges := _KEY_BLOCK.findall(line):
                    key_lines_left = _LONGEST_KEY if edges[-1] == "BEGIN" else 0
                elif key_lines_left and line:
                    key_lines_left -= 1
                    lines[index] = _KEY_LINE.sub(MASK, line)
            text = "\n".join(lines)
        yield text.encode("latin-1")


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


def _hidden(match: re.Match[str]) -> str:
    start, end = (offset - match.start() for offset in match.span(match.lastgroup or 0))
    return match[0][:start] + MASK + match[0][end:]
