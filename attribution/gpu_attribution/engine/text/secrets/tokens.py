"""Finds secrets by their own form, with the patterns of detect-secrets and ours for the services that it lacks."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

from gpu_attribution.engine.text.secrets import Span
from gpu_attribution.engine.text.secrets.values import is_random

# These also match a token that was cut short at the end of a quoted line.
_PREFIXED = re.compile(
    r"(?:(?<![A-Za-z0-9])|(?<=\\n))(?:(?:hf_|gh[opsur]_)(?=\w{0,200}[A-Z\d]|[a-z]{30})[A-Za-z0-9]{16,}"
    r"|(?:github_pat_|glpat-|glsa_|nvapi-|xox[abpr]-|wandb_v1_|hvs\.|dckr_pat_|pypi-AgE)[\w-]{12,})"
    r"|(?<![\w-])(?:sk-(?=[\w-]{0,200}[A-Z\d])|AIza|ya29\.)[\w-]{20,}"
    # DeepSpeed's list of hosts is JSON in base64 too.
    r"|(?<!world_info=)\beyJ[\w-]{8,}(?:\.[\w-]*){0,2}",
    re.ASCII,
)
_KEY_IN_ONE_LINE = re.compile(r"-----BEGIN [A-Z ]{0,40}PRIVATE KEY-----((?:[A-Za-z0-9+/= ]|\\{1,2}n){16,})")
_WORD = re.compile(r"[\w+/.:-]{20,500}=*", re.ASCII)
_HASH = re.compile(r"\b[\da-f]{20,}\b(?!-us)")
# These detectors are skipped, because our finders know more spellings of named values, URL passwords, JWT and PEM.
_COVERED = ("BasicAuth", "Cloudant", "Ibm", "Jwt", "PrivateKey", "Softlayer")


def find_prefixed(text: str) -> Iterator[Span]:
    yield from (found.span() for found in _PREFIXED.finditer(text))
    yield from (found.span(1) for found in _KEY_IN_ONE_LINE.finditer(text))


def find_vendor_tokens(text: str) -> Iterator[Span]:
    """detect-secrets takes 0.15 s to import and reads about 1 MB a second, so it sees only words that look random."""
    for word in _WORD.finditer(text):
        yield from ((word.start() + start, word.start() + end) for start, end in _vendor_tokens_in(word[0]))


@lru_cache(maxsize=4096)
def _vendor_tokens_in(word: str) -> list[Span]:
    if not is_random(_HASH.sub("", word.replace("_", " ")), 20):
        return []
    return [found.span() for pattern in _vendor_patterns() for found in pattern.finditer(word)]


@cache
def _vendor_patterns() -> list[re.Pattern[str]]:
    """Takes only the detectors' patterns, because their methods may send a token to its vendor to verify it."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    detectors: list[type] = list(get_mapping_from_secret_type_to_class().values())
    wanted = (each for each in detectors if not each.__name__.startswith(_COVERED))
    return [pattern for each in wanted for pattern in getattr(each(), "denylist", ())]
