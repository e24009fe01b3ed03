"""A cache on disk for things that are slow to build. It may be missing, read-only or damaged: that only costs time."""

import contextlib
import hashlib
import os
from pathlib import Path


def digest(*parts: bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(len(part).to_bytes(8) + part)
    return total.hexdigest()[:16]


def load(folder: Path | None, name: str) -> bytes | None:
    if folder is None:
        return None
    try:
        stored = (folder / name).read_bytes()
    except OSError:
        return None
    checksum, _, content = stored.partition(b"\n")
    return content if checksum == digest(content).encode() else None


def store(folder: Path | None, name: str, content: bytes) -> None:
    if folder is None:
        return
    partial = folder / f"{name}.{os.urandom(6).hex()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(digest(content).encode() + b"\n" + content)
        partial.replace(folder / name)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
