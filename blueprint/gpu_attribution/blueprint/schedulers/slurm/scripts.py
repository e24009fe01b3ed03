"""Reads a batch script from its file, for clusters whose accounting does not keep scripts."""

import contextlib
import threading
from collections.abc import Sequence

from gpu_attribution.blueprint.core.file_access import FileAccess

_LONGEST_HEAD = 64 * 1024
_MOST_TRIED = 16
_SECONDS = 5


def script_on_disk(paths: Sequence[str], uid: int | None) -> str | None:
    """The file may have been edited since, which is why this comes last."""
    found: list[str] = []

    def look() -> None:
        for path in paths[:_MOST_TRIED]:
            with contextlib.suppress(OSError, ValueError), FileAccess(uid, ()).open(path) as file:
                if (head := file.read(_LONGEST_HEAD)).startswith(b"#!"):
                    found.append(head.decode(errors="surrogateescape"))
                    return

    if paths:
        reader = threading.Thread(target=look, daemon=True)  # a dead mount must not stop the lookup
        reader.start()
        reader.join(_SECONDS)
    return found[0] if found else None
