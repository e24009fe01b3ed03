"""Writes files that quote logs, which other users of the host may have no right to read."""

import os
from pathlib import Path


def private_opener(path: str | Path, flags: int) -> int:
    """An `opener` for `open`. Only its owner can read a new file; an existing file keeps its mode."""
    return os.open(path, flags, 0o600)
