"""Indexes the attempt's notes: the lines that signatures with the role `note` matched, mostly NCCL's INFO lines."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.timeline import Timeline, cached_between_rulings, in_window
from gpu_attribution.engine.extract.lines import ENDS_ATTEMPT
from gpu_attribution.engine.model.events import Note, Occurrence, Source
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.engine.text.wording import natural_order
from gpu_attribution.rules.findings.nodes import node_of_line

_NCCL_PREFIX = re.compile(rb":\d+:\d+ \[\d+\] NCCL ")
_MAX_QUOTES = 3


class NoteLine(NamedTuple):
    source: Source
    at: Occurrence
    fields: Mapping[str, str]
    node: str | None

    @property
    def evidence(self) -> Evidence:
        return quote(self.source, self.at)


class NoteIndex:
    def __init__(self, job: Timeline) -> None:
        self._by_signature: defaultdict[str, list[NoteLine]] = defaultdict(list)
        # The signatures that reached their limit of lines in some log, so that an absent line proves nothing.
        self.truncated = frozenset(name for source in job.sources for name in source.notes_cut)
        earlier_attempt_ends = _last_lines_of_earlier_attempts(job)
        for source in job.sources:
            for note in source.notes:
                if note.at.line > earlier_attempt_ends.get(source, 0) and in_window(note.at, job.scope):
                    line = NoteLine(source, note.at, note.fields, _node_of_note(job, source, note))
                    self._by_signature[note.name].append(line)

    def find(self, signature: str, /, **fields: str) -> list[NoteLine]:
        """The lines of a signature whose fields have the given values."""
        return [line for line in self._by_signature.get(signature, ()) if fields.items() <= line.fields.items()]

    def setting(self, name: str) -> list[NoteLine]:
        return self.find("nccl-setting", name=name)

    def values(self, signature: str, field: str) -> list[str]:
        return sorted({line.fields[field] for line in self.find(signature) if field in line.fields}, key=natural_order)

    def largest_communicator(self, field: Literal["nodes", "ranks"]) -> int | None:
        return max(map(int, self.values("nccl-communicator-shape", field)), default=None)

    def nvlink_domains(self) -> dict[tuple[str, str], list[NoteLine]]:
        """Groups lines by fabric UUID and clique. A UUID of zeros means that the GPU is in no domain."""
        lines = (line for line in self.find("nccl-nvlink-domain") if line.fields["uuid"].strip("0."))
        return group_by(lines, lambda line: (line.fields["uuid"], line.fields["clique"]))

    def uses_multi_node_nvlink(self) -> bool:
        names = ("nccl-communicator-shape", "nccl-nvlink-clique")
        return bool(self.find("nccl-via-mnnvl")) or any(self.find(name, mnnvl="1") for name in names)


@cached_between_rulings
def index_notes(job: Timeline) -> NoteIndex:
    return NoteIndex(job)


def nodes_in(lines: Iterable[NoteLine]) -> tuple[str, ...]:
    return tuple(sorted({line.node for line in lines if line.node}, key=natural_order))


def pick_quotes(*groups: Iterable[NoteLine | Evidence | None]) -> tuple[Evidence, ...]:
    """Quotes the first line of each group, and fills up to three quotes from the first group."""
    main, *others = (list(filter(None, group)) for group in groups)
    supporting = [group[0] for group in others if group]
    chosen = [*main[: max(1, _MAX_QUOTES - len(supporting))], *supporting]
    return tuple(dict.fromkeys(each.evidence if isinstance(each, NoteLine) else each for each in chosen))


def _node_of_note(job: Timeline, source: Source, note: Note) -> str | None:
    if len(_NCCL_PREFIX.findall(note.at.raw)) > 1:  # two ranks' lines ran together, so the prefix may be either's
        return None
    return node_of_line(job, source, note.node, note.rank, note.task)


def _last_lines_of_earlier_attempts(job: Timeline) -> dict[Source, int]:
    """NCCL's lines are undated, so in a log of several attempts only their position shows which attempt wrote them."""
    start = job.workload.start.timestamp() if job.workload.start else 0
    kills = [event for event in job.ever_tagged(ENDS_ATTEMPT) if (event.last.time or start) < start]
    return {event.source: event.last.line for event in sorted(kills, key=lambda event: event.last.line)}
