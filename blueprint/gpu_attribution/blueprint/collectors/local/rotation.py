"""Finds the files that logrotate has made of a log."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from gpu_attribution.blueprint.core.path_templates import PathMatch

# A number, or a date as `dateformat` may write it. With `extension`, it stands before the log's own suffix.
_ROTATED = re.compile(
    r"(?P<stem>.+?)(?:\.\d{1,4}|[-_.](?:20\d\d[-_.]?\d\d[-_.]?\d\d(?:[-_.T]?\d{1,10}){0,3}|\d{10}))"
    r"(?P<suffix>\.(?:log|txt|out|err|json))?(?P<packed>\.(?:gz|xz|zst|zstd|bz2))?"
)
# The usual values of `olddir`.
_OLD_FOLDERS = ("old", "oldlogs", "archive", "archived", "rotated")


def with_rotated(matches: Iterable[PathMatch]) -> Iterator[PathMatch]:
    """Each log, and then its rotated files. They are found even while the log itself is yet to be made again."""
    listings: dict[str, dict[str, list[str]]] = {}
    for match in matches:
        yield match
        if not match.error:
            path = PurePosixPath(match.path)
            if (folder := str(path.parent)) not in listings:
                listings[folder] = _rotated_in(folder)
            yield from (match._replace(path=each) for each in listings[folder].get(path.name, ()))


def _rotated_in(folder: str, *, is_old: bool = False) -> dict[str, list[str]]:
    """Paths, by the name of the log that they were."""
    names: set[str] = set()
    # What is wrong with the folder shows when the log itself is opened.
    with contextlib.suppress(OSError, ValueError):
        names = set(os.listdir(folder))  # noqa: PTH208
    found: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(names):
        rotated = _ROTATED.fullmatch(name)
        # While a file is being compressed, only the original is whole.
        if rotated and not (rotated["packed"] and name.removesuffix(rotated["packed"]) in names):
            found[rotated["stem"] + (rotated["suffix"] or "")].append(f"{folder}/{name}")
        elif name in _OLD_FOLDERS and not is_old:
            for log, paths in _rotated_in(f"{folder}/{name}", is_old=True).items():
                found[log] += paths
    return found
