"""Assembles the parsed lines of nccl-tests into runs, from files of their own or from a job's log."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.timeline import Timeline, cached_between_rulings, in_window
from gpu_attribution.engine.model.artifacts import Printout
from gpu_attribution.engine.model.events import Occurrence, Source
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.rules.findings.nodes import node_of_line
from gpu_attribution.rules.findings.speed.formatting import describe_test, format_bandwidth
from gpu_attribution.rules.parsers.tools.nccl import HeaderLine, NcclTestsOutput, RankLine, ResultRow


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
            _add_line(job, open_runs[stream], printout, line)
    return [run for run in runs if run.results]


def _starts_next_run(run: NcclTestRun, line: HeaderLine | RankLine | ResultRow) -> bool:
    """A run prints its header lines, then its ranks, then its results."""
    if isinstance(line, HeaderLine):
        return bool(run.hosts or run.results)
    return isinstance(line, RankLine) and bool(run.results)


def _add_line(job: Timeline, run: NcclTestRun, printout: Printout, line: HeaderLine | RankLine | ResultRow) -> None:
    if isinstance(line, HeaderLine):
        run.name = line.test_name or run.name
    elif isinstance(line, RankLine):
        node = job.hosts.canonical_name(line.host)
        run.hosts[line.rank] = node or node_of_line(job, printout.log, printout.host, None, printout.task)
        run.gpu_model = line.gpu_model
    else:
        run.results.append(line)
