"""What the attempt's logs note of NCCL's set-up, by node."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.timeline import Timeline, in_window
from gpu_attribution.engine.extract.lines import ENDS_ATTEMPT
from gpu_attribution.engine.model.events import Note, Occurrence, Source
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.engine.text.wording import natural_order
from gpu_attribution.rules.findings.caching import once_a_job
from gpu_attribution.rules.findings.steps import node_of

_SPEAKER = re.compile(rb":\d+:\d+ \[\d+\] NCCL ")
_QUOTES = 3


class Said(NamedTuple):
    source: Source
    at: Occurrence
    fields: Mapping[str, str]
    node: str | None

    @property
    def evidence(self) -> Evidence:
        return quote(self.source, self.at)


class Notes:
    def __init__(self, job: Timeline) -> None:
        self._by_name: defaultdict[str, list[Said]] = defaultdict(list)
        self.cut = frozenset(name for source in job.sources for name in source.notes_cut)
        begins = _where_the_attempt_begins(job)
        for source in job.sources:
            for note in source.notes:
                at = note.at
                if at.line > begins.get(source, 0) and in_window(at, job.scope):
                    self._by_name[note.name].append(Said(source, at, note.fields, _node(job, source, note)))

    def of(self, name: str, /, **fields: str) -> list[Said]:
        return [said for said in self._by_name.get(name, ()) if fields.items() <= said.fields.items()]

    def setting(self, name: str) -> list[Said]:
        return self.of("nccl-setting", name=name)

    def values(self, name: str, field: str) -> list[str]:
        return sorted({said.fields[field] for said in self.of(name) if field in said.fields}, key=natural_order)

    def most(self, field: str) -> int | None:
        """The `nodes` or `ranks` of the largest communicator."""
        return max(map(int, self.values("nccl-communicator-shape", field)), default=None)

    def nvlink_domains(self) -> dict[tuple[str, str], list[Said]]:
        domains: dict[tuple[str, str], list[Said]] = {}
        for said in self.of("nccl-nvlink-domain"):
            if said.fields["uuid"].strip("0."):
                domains.setdefault((said.fields["uuid"], said.fields["clique"]), []).append(said)
        return domains


@once_a_job
def notes_of(job: Timeline) -> Notes:
    return Notes(job)


def nodes_in(lines: Iterable[Said]) -> tuple[str, ...]:
    return tuple(sorted({said.node for said in lines if said.node}, key=natural_order))


def quotes(*groups: Iterable[Said | Evidence | None]) -> tuple[Evidence, ...]:
    """The first line of each group, and more of the first where the others have none."""
    present = [list(filter(None, group)) for group in groups]
    others = [group[0] for group in present[1:] if group]
    chosen = [*present[0][: max(1, _QUOTES - len(others))], *others]
    return tuple(dict.fromkeys(each.evidence if isinstance(each, Said) else each for each in chosen))


def _node(job: Timeline, source: Source, note: Note) -> str | None:
    # Of two ranks' lines glued together, the prefix may be the other one's.
    return None if len(_SPEAKER.findall(note.at.raw)) > 1 else node_of(job, source, note.node, note.rank, note.task)


def _where_the_attempt_begins(job: Timeline) -> dict[Source, int]:
    """NCCL's lines are undated, so in a log of several attempts only their place tells whose they are."""
    opens = job.workload.start.timestamp() if job.workload.start else 0
    kills = [event for event in job.ever_tagged(ENDS_ATTEMPT) if (event.last.time or opens) < opens]
    return {event.source: event.last.line for event in sorted(kills, key=lambda event: event.last.line)}
