"""Hides tokens, keys and passwords in text that is about to be shown or stored. `secrets` finds them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpu_attribution.engine.text.finder import Finder
from gpu_attribution.engine.text.secrets import NAME_SUFFIX, SECRET_NAME

MASK = "[masked]"


# What lower-cased text must hold for each of `_finders` to be worth its time. Both `re` and Hyperscan read these.
_CUES = (
    rf"""(?:{SECRET_NAME}){NAME_SUFFIX}[\s"'\\=:>]""",
    "authorization",
    r"cookie|\t(?:true|false)\t",
    "curl|login|twine|mongosh|mysql|mariadb|redis-cli|creds",
    r"login|sshpass|alias set|-stdin|with-token|auth=?\(",
    r"[^ ]@[^ ]|(?:signature|sig|credential)=",
    r"hf_|gh[opsur]_|_pat_|glpat-|glsa_|nvapi-|xox|wandb_v1_|hvs\.|pypi-a|sk-|aiza|ya29\.|eyj|private key-",
    r"[a-z\d]{20}[^a-z\d]",
)
_KEY_BLOCK = re.compile(r"-----(BEGIN|END) [A-Z ]*PRIVATE KEY(?: BLOCK)?-----")
_KEY_LINE = re.compile(r"(?<![A-Za-z0-9+/])(?:[A-Za-z0-9+/]{20,}+={0,2}|[A-Za-z0-9+/]++={1,2})(?=[ \r]*$)")
_LONGEST_KEY = 200
_LONGEST_HELD_LINE = 8192


def mask(text: str) -> str:
    lowered = text.lower() + "\n"
    cued = [index for index, cue in enumerate(_CUES) if re.search(cue, lowered)]
    return _without_keys(_without_secrets(text, cued), 0)[0] if cued else text


def mask_blocks(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """For a whole log, in blocks of whole lines. Every line keeps its number."""
    key_lines_left, held = 0, ""
    for block in blocks:
        # A secret may be known by the line before it or after it, so a block's last line is masked again with the next.
        text = "".join(_near_cues(held + block.decode("latin-1")))
        last = text.rfind("\n", 0, -1) + 1
        last = last if len(text) - last <= _LONGEST_HELD_LINE else len(text)
        ready, key_lines_left = _without_keys(text[:last], key_lines_left)
        held = text[last:]
        yield ready.encode("latin-1")
    yield _without_keys(held, key_lines_left)[0].encode("latin-1")


def _near_cues(text: str) -> Iterator[str]:
    """The text in parts. Only the lines that hold a cue, and their neighbours, are searched for secrets."""
    done = start = end = line_end = 0
    cued: set[int] = set()
    for position, index in _cue_finder().ends_and_ids(f"{text}\n".encode("latin-1"), lambda _: False) or ():
        if position > line_end:
            before = text.rfind("\n", 0, max(0, text.rfind("\n", 0, position - 1))) + 1
            if before > end:
                yield from (text[done:start], _without_secrets(text[start:end], cued))
                done, start, cued = end, before, set()
            line_end = text.find("\n", position - 1) + 1 or len(text) + 1
            end = text.find("\n", line_end) + 1 or len(text)
        cued.add(index)
    yield from (text[done:start], _without_secrets(text[start:end], cued), text[end:])


def _without_secrets(text: str, cued: Collection[int]) -> str:
    parts, done = [], 0
    for start, end in sorted(span for index in cued for span in _finders()[index](text)):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _without_keys(text: str, key_lines_left: int) -> tuple[str, int]:
    """Hides the lines of private keys. Also returns how many more lines may belong to one that has not ended."""
    if not (key_lines_left or "PRIVATE KEY" in text):
        return text, 0
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if edges := _KEY_BLOCK.findall(line):
            key_lines_left = _LONGEST_KEY if edges[-1] == "BEGIN" else 0
        elif key_lines_left and line:
            key_lines_left -= 1
            lines[index] = _KEY_LINE.sub(MASK, line)
    return "\n".join(lines), key_lines_left


@cache
def _finders() -> Sequence[Callable[[str], Iterable[tuple[int, int]]]]:
    """In the order of `_CUES`. Most diagnoses need none, and so do not wait for their patterns to compile."""
    from gpu_attribution.engine.text.secrets import commands, named, tokens

    return (
        named.settings,
        named.authorizations,
        named.cookies,
        commands.options,
        commands.arguments,
        commands.urls,
        tokens.prefixed,
        tokens.of_vendors,
    )


@cache
def _cue_finder() -> "Finder":
    from hyperscan import HS_FLAG_CASELESS

    from gpu_attribution.engine.text.finder import Finder

    return Finder(list(enumerate(_CUES)), HS_FLAG_CASELESS, None)
