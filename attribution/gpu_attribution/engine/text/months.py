"""Reads a month's name in the languages that servers are set to. The names are CLDR's, through Babel."""

from collections import defaultdict
from functools import cache, lru_cache

_ENGLISH = {name: number for number, name in enumerate(b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(), 1)}
# Babel takes seconds to load all of its languages.
_LANGUAGES = (
    "en de de_AT fr es pt it nl sv da nb fi is pl cs sk sl hr hu ro ca et lv lt ru uk be bg sr el tr he ar fa hi th id "
    "ms ja zh ko"
)
_SHORTEST_ABBREVIATION = 3


def month_number(name: bytes) -> int | None:
    """None for a word that is no month's name, or is that of different months in different languages."""
    return int(name) if name.isdigit() else _ENGLISH.get(name) or _in_any_language(name)


@lru_cache(maxsize=256)
def _in_any_language(name: bytes) -> int | None:
    try:
        word = _plain(name.decode())
    except UnicodeDecodeError:
        word = _plain(name.decode("latin-1"))
    names = _names()
    months = names.get(word, set())
    # The C library shortens some names further than CLDR does.
    if not months and len(word) >= _SHORTEST_ABBREVIATION:
        months = {month for known, numbers in names.items() if known.startswith(word) for month in numbers}
    return min(months) if len(months) == 1 else None


@cache
def _names() -> dict[str, set[int]]:
    from babel import Locale

    names: defaultdict[str, set[int]] = defaultdict(set)
    for language in _LANGUAGES.split():
        months = Locale.parse(language).months
        for context in ("format", "stand-alone"):
            for width in ("abbreviated", "wide"):
                for number, name in months[context][width].items():
                    names[_plain(name)].add(number)
    return dict(names)


def _plain(name: str) -> str:
    return name.casefold().rstrip(".").lstrip("0")
