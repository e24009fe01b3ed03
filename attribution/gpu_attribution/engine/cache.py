"""A cache on disk for things that are slow to build. It may be missing, read-only or damaged: that only costs time."""

import contextlib
import hashlib
import os
from pathlib import Path


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(len(part).to_bytes(8) + part for part in parts)).hexdigest()[:16]


def load(folder: Path | None, name: str) -> bytes | None:
    try:
        stored = (folder / name).read_bytes() if folder else b""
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
