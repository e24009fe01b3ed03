"""Reads the files that are not logs, such as dumps. Each is read whole by the reader that knows its first bytes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gpu_attribution.engine.model.artifacts import Artifact, ArtifactReader
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.reading import PeekableStream, Readable
from gpu_attribution.engine.text.wording import printable, shorten

_BLOCK_BYTES = 2**20


class ArtifactLoader:
    def __init__(self, readers: Sequence[ArtifactReader]) -> None:
        self._readers = readers
        self._shared: defaultdict[str, dict[Any, Any]] = defaultdict(dict)

    def read(self, stream: PeekableStream, source: Source) -> Artifact[object] | None:
        """None if no reader knows the file. An unusable file gives no content, and its source says why."""
        reader = next((each for each in self._readers if each.recognises(stream.head)), None)
        if reader is None:
            return None
        source.format, source.log_class = reader.name, "node"
        try:
            data = _read_whole(stream, reader.most_bytes)
            content = reader.read(data, source, self._shared[reader.name])
        except (OSError, ValueError) as error:
            source.error = printable(shorten(getattr(error, "strerror", None) or str(error), 300))
            return Artifact(source, None)
        source.bytes_read = len(data)
        return Artifact(source, content)


def _read_whole(stream: Readable, limit: int) -> bytes:
    parts, size = [], 0
    while part := stream.read(_BLOCK_BYTES):
        parts.append(part)
        size += len(part)
        if size > limit:
            raise ValueError(f"larger than the limit of {limit // 2**20} MiB")
    return b"".join(parts)
