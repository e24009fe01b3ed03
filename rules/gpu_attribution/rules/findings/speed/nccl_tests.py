"""Reads the output of nccl-tests, in the layouts of every version, from its own file or out of a job's log."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.timeline import Timeline, in_window
from gpu_attribution.engine.model.artifacts import Printout, PrintoutLine
from gpu_attribution.engine.model.events import Occurrence
from gpu_attribution.engine.model.sections import Evidence
from gpu_attribution.rules.findings.caching import once_a_job
from gpu_attribution.rules.findings.steps import node_of
from gpu_attribution.rules.parsers.tools.nccl import _RANK, _ROW, _STARTING, NcclTestsOutput


class Result(NamedTuple):
    message_bytes: int
    # GB/s, out of place.
    bus: float
    algorithm: float
    reduces: bool
    evidence: Evidence


@dataclass
class Run:
    name: str | None = None
    hosts: dict[int, str | None] = field(default_factory=dict)
    gpu_model: str | None = None
    results: list[Result] = field(default_factory=list)

    @property
    def nodes(self) -> frozenset[str]:
        return frozenset(filter(None, self.hosts.values()))

    @property
    def largest(self) -> Result:
        return max(self.results, key=lambda result: (result.message_bytes, result.bus))

    @property
    def collective(self) -> str | None:
        """Older versions do not name the test, but each has its own ratio of the two bandwidths."""
        result, ranks = self.largest, len(self.hosts)
        if self.name or ranks < 2 or result.algorithm < 1:
            return self.name
        factor = result.bus / result.algorithm * ranks / (ranks - 1)
        if result.reduces and abs(factor - 2) < 0.03:
            return "all_reduce"
        return "reduce_scatter" if result.reduces and abs(factor - 1) < 0.015 else None


@once_a_job
def runs_of(job: Timeline) -> list[Run]:
    runs: list[Run] = []
    current: dict[Hashable, Run] = {}
    for printout in (artifact.content for artifact in job.artifacts(Printout)):
        if not isinstance(printout.content, NcclTestsOutput):
            continue
        if _is_in_a_job_log(printout) and not in_window(printout.at, job.scope):
            continue
        speaker = printout.log, printout.label
        for line in printout.content.lines:
            if speaker not in current or _begins_another(current[speaker], line.text):
                runs.append(Run())
                current[speaker] = runs[-1]
            _add(job, current[speaker], printout, line)
    return [run for run in runs if run.results]


def _is_in_a_job_log(printout: Printout) -> bool:
    """A test that was saved by itself counts whenever it ran."""
    return printout.log.log_class == "job"


def _begins_another(run: Run, text: str) -> bool:
    return text.startswith("#") and (bool(run.results) or (bool(run.hosts) and not _RANK.match(text)))


def _add(job: Timeline, run: Run, printout: Printout, line: PrintoutLine) -> None:
    if starting := _STARTING.match(line.text):
        run.name = starting[1][:40]
    elif rank := _RANK.match(line.text):
        run.hosts[int(rank[1])] = job.hosts.canonical_name(rank[2]) or node_of(
            job, printout.log, printout.host, None, printout.task
        )
        run.gpu_model = rank[3][:80]
    elif row := _ROW.match(line.text):
        evidence = quote(printout.log, Occurrence(line.number, " ".join(line.text.split()).encode()))
        reduces = row["operation"] not in (None, "none")
        run.results.append(Result(int(row["size"]), float(row["bus"]), float(row["algorithm"]), reduces, evidence))
