"""All the evidence of one attempt, in the one form that is diagnosed, sent to a remote engine, or bundled."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu_attribution.blueprint.evidence.files.limits import ReadBudget, UnpackMeter
from gpu_attribution.blueprint.evidence.files.streams import FileStream, decompress
from gpu_attribution.blueprint.evidence.files.walk import FoundFile
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.spool import InMemory, Rereadable
from gpu_attribution.engine import Coverage


class EvidenceItem(NamedTuple):
    header: Header
    content: Rereadable
    # When reading must stop, on the clock of `time.monotonic`. A scan takes as long as it is given lines.
    deadline: float | None = None

    @classmethod
    def of_text(cls, header: Header, text: str) -> "EvidenceItem":
        return cls(header, InMemory(text.encode(errors="replace")))

    def open(self, on_read: Callable[[int], None] | None = None, allowance: ReadBudget | None = None) -> FileStream:
        meter = UnpackMeter(allowance or ReadBudget())
        stream = decompress(FileStream(meter.stored(self.content.again().read), on_read), meter)
        meter.begin(stream.head)

        def read(size: int) -> bytes:
            if self.deadline is not None and time.monotonic() > self.deadline:
                raise OSError("the rest was not read in time (scan_timeout)")
            return stream.read(size)

        return stream if self.deadline is None else FileStream(read)


@dataclass(frozen=True)
class EvidenceSet:
    job: JobFile
    items: Sequence[EvidenceItem]
    coverage: Sequence[Coverage] = ()

    def walk(self, on_read: Callable[[int], None] | None = None) -> Iterator[FoundFile]:
        """As if the pieces were files in a folder."""
        allowance = ReadBudget()
        for piece in self.items:
            source = piece.header.source
            yield FoundFile(source, source.count("/") + 1, piece.open(on_read, allowance), header=piece.header)
