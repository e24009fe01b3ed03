"""Writes files that quote logs, which other users of the host may have no right to read."""

import os
from pathlib import Path


def private_opener(path: str | Path, flags: int) -> int:
    """For `open`. A new file is its owner's alone; one that exists keeps the mode that it was given."""
    return os.open(path, flags, 0o600)
