"""Gathers what NCCL printed in an attempt: its INFO lines, and the runs of nccl-tests.

The INFO lines are *notes*, which signatures with the role `note` matched. A few other lines are notes too.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpu_attribution.engine import Evidence
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.timeline import Timeline, cached_between_rulings, in_window
from gpu_attribution.engine.extract.lines import ENDS_ATTEMPT
from gpu_attribution.engine.model.artifacts import Printout
from gpu_attribution.engine.model.events import Occurrence, Source
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import natural_order
from gpu_attribution.rules.findings.nodes import node_of_line
from gpu_attribution.rules.findings.speed.formatting import describe_test, format_bandwidth
from gpu_attribution.rules.parsers.tools.nccl import HeaderLine, NcclTestsOutput, RankLine, ResultRow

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
                    # If two ranks' lines ran together, the prefix may be either's.
                    garbled = len(_NCCL_PREFIX.findall(note.at.raw)) > 1
                    node = None if garbled else node_of_line(job, source, note.node, note.rank, note.task)
                    self._by_signature[note.name].append(NoteLine(source, note.at, note.fields, node))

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


def _last_lines_of_earlier_attempts(job: Timeline) -> dict[Source, int]:
    """NCCL's lines are undated, so in a log of several attempts only their position shows which attempt wrote them."""
    start = job.workload.start.timestamp() if job.workload.start else 0
    kills = [event for event in job.ever_tagged(ENDS_ATTEMPT) if (event.last.time or start) < start]
    return {event.source: event.last.line for event in sorted(kills, key=lambda event: event.last.line)}


@dataclass
class NcclTestRun:
    log: Source
    name: str | None = None
    # The node of each rank.
    hosts: dict[int, str | None] = field(default_factory=dict)
    gpu_model: str | None = None
    results: list[ResultRow] = field(default_factory=list)

    @property
    def nodes(self) -> frozenset[str]:
        return frozenset(filter(None, self.hosts.values()))

    @property
    def largest(self) -> ResultRow:
        """The result for the largest message, by which a run is judged."""
        return max(self.results, key=lambda row: (row.message_bytes, row.bus))

    @property
    def collective(self) -> str | None:
        """Older versions do not name the test, but each test has its own ratio of bus to algorithm bandwidth."""
        row, ranks = self.largest, len(self.hosts)
        if self.name or ranks < 2 or row.algorithm < 1:
            return self.name
        factor = row.bus / row.algorithm * ranks / (ranks - 1)
        if row.reduces and abs(factor - 2) < 0.03:
            return "all_reduce"
        return "reduce_scatter" if row.reduces and abs(factor - 1) < 0.015 else None

    def describe(self) -> str:
        test = describe_test(self.collective, len(self.hosts), self.largest.message_bytes)
        return f"{test} reaches {format_bandwidth(self.largest.bus)}"

    def quote(self, row: ResultRow) -> Evidence:
        return quote(self.log, Occurrence(row.line.number, " ".join(row.line.text.split()).encode()))


@cached_between_rulings
def nccl_test_runs(job: Timeline) -> list[NcclTestRun]:
    runs: list[NcclTestRun] = []
    open_runs: dict[Hashable, NcclTestRun] = {}
    for artifact in job.artifacts(Printout):
        printout = artifact.content
        if not isinstance(printout.content, NcclTestsOutput):
            continue
        # A test in a job's log must be from this attempt. One that was saved separately counts whenever it ran.
        if printout.log.log_class == "job" and not in_window(printout.at, job.scope):
            continue
        stream = printout.log, printout.label
        for line in printout.content.lines:
            if stream not in open_runs or _starts_next_run(open_runs[stream], line):
                open_runs[stream] = NcclTestRun(printout.log)
                runs.append(open_runs[stream])
            run = open_runs[stream]
            if isinstance(line, HeaderLine):
                run.name = line.test_name or run.name
            elif isinstance(line, RankLine):
                node = job.hosts.canonical_name(line.host)
                run.hosts[line.rank] = node or node_of_line(job, printout.log, printout.host, None, printout.task)
                run.gpu_model = line.gpu_model
            else:
                run.results.append(line)
    return [run for run in runs if run.results]


def _starts_next_run(run: NcclTestRun, line: HeaderLine | RankLine | ResultRow) -> bool:
    """A run prints its header lines, then its ranks, then its results."""
    if isinstance(line, HeaderLine):
        return bool(run.hosts or run.results)
    return isinstance(line, RankLine) and bool(run.results)
