"""Works out on which node, and when, each tool's output was captured. If nothing shows it plainly, it stays unknown."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from gpu_attribution.engine import Evidence, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.timeline import cached_between_rulings, in_window
from gpu_attribution.engine.extract.lines import MAX_QUOTE_BYTES
from gpu_attribution.engine.model.artifacts import Printout, PrintoutLine
from gpu_attribution.engine.model.events import Occurrence, Source
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.rules.parsers.tools.capture_script import Capture, EndOfCapture

T = TypeVar("T")

_MAX_SCRIPT_SECONDS = 1800
_DATE_OUTPUT = re.compile(r"(?!.*Timestamp).{0,32}\d\d:\d\d:\d\d.{0,16}")
_TOOL_NAME = re.compile(
    r"(?<![a-z0-9])(?:nvidia|smi|query|q|topo(?:logy)?|m|nvlink|status|ibstat|turbostat|perf|report|ethtool|counters"
    r"|captures?|before|after)(?![a-z0-9])[-_.]?",
    re.IGNORECASE,
)
_PROMPT = re.compile(r"[\w.-]@(?P<host>[\w.-]+)[: ][^$#]*[$#] (?P<command>.*)")
_SHOWS_ANOTHER_HOST = re.compile(r"\b(?:ssh|srun|mpirun|pdsh|clush|ansible|kubectl|cat|less|more|head|tail)\b")
# A host's name as clush -b, dshbak, tail or a loop's echo prints it above that host's output.
_HOST_HEADING = re.compile(r"[-=#*>\[ ]*(?:(?i:host(?:name)?|node): )?(?P<host>[A-Za-z][\w.-]*\w)[-=#*<\]: ]*")
# The heading under which clush -b merges the output of several nodes.
_HOSTLIST_HEADING = re.compile(r"\S*[\[,]\S+(?: \(\d+\))?")
_SEPARATOR_LINE = re.compile(r"[-=#*\s]*")
_TYPICAL_HOST_NAME = re.compile(r"[a-z][a-z0-9_-]*\d[a-z]?(?:\.[a-z0-9.-]+)?")


@dataclass(frozen=True, eq=False)
class ToolOutput(Generic[T]):
    """A parsed printout, with its node and time where those are known."""

    content: T
    printout: Printout
    node: str | None
    time: float | None
    # The run of the capture script that it belongs to.
    capture: Capture | None

    @property
    def node_key(self) -> tuple[str, str]:
        """A key that is equal for the outputs of one node, even if the node's name is unknown."""
        return (self.node, "") if self.node else (self.printout.log.name, self.printout.label)

    def occurrence(self, line: PrintoutLine) -> Occurrence:
        text = " ".join(line.text.split())[:MAX_QUOTE_BYTES]
        return Occurrence(line.number, text.encode(), self.time, self.time, self.time)

    def quote(self, line: PrintoutLine) -> Evidence:
        return quote(self.printout.log, self.occurrence(line))


def tool_outputs(job: Timeline, kind: type[T]) -> list[ToolOutput[T]]:
    """The job's outputs whose parsed content is of the given class."""
    return [output for output in _all_outputs(job) if isinstance(output.content, kind)]


@cached_between_rulings
def _all_outputs(job: Timeline) -> list[ToolOutput[Any]]:
    printouts = [artifact.content for artifact in job.artifacts(Printout)]
    if not printouts:
        return []
    path_nodes = _nodes_from_paths(job, dict.fromkeys(printout.log for printout in printouts))
    tasks: defaultdict[tuple[Source, type], set[int]] = defaultdict(set)
    for printout in printouts:
        if printout.task is not None:
            tasks[printout.log, type(printout.content)].add(printout.task)

    outputs = []
    for (log, label), labelled in group_by(printouts, lambda each: (each.log, each.label)).items():
        heading = None
        for printout, runs in _with_script_runs(labelled):
            run = runs[0] if len(runs) == 1 else None
            capture = run.content if run and isinstance(run.content, Capture) else None
            own_heading = None if label else _heading_above(job.hosts, printout)
            # A heading also covers later printouts, except in a job's log, where any node may print next.
            if own_heading is not None or log.log_class == "job":
                heading = own_heading
            claims = (capture and capture.values.get("node"), printout.host, heading)
            names = [name for name in claims if name]
            node = _node_from_names(job, names, log)
            if node is None and (printout.task is not None or printout.rank is not None):
                node = _node_from_label(job, printout, tasks[log, type(printout.content)])
            elif node is None and heading != "":
                node = path_nodes[log]
            if node is None and len(job.workload.nodes) == 1 and not names:
                node = job.workload.nodes[0]
            if len(runs) > 1 and not label:  # several nodes' lines are interleaved
                node = None
            outputs.append(ToolOutput(printout.content, printout, node, _capture_time(printout, run), capture))
    return outputs


def _with_script_runs(printouts: list[Printout]) -> Iterator[tuple[Printout, list[Printout]]]:
    """Pairs each printout with the runs of the capture script that it may belong to: two, if runs overlap."""
    runs: list[Printout] = []
    open_runs = 0
    for printout in printouts:
        if isinstance(printout.content, Capture):
            runs, open_runs = [*runs[-1:], printout], open_runs + 1
            yield printout, [printout]
        elif isinstance(printout.content, EndOfCapture):
            open_runs = max(0, open_runs - 1)
            runs = runs if open_runs else []
        else:
            yield printout, runs


def _capture_time(printout: Printout, run: Printout | None) -> float | None:
    """The printout's own time, or that of a `date` just above it.

    Tools print no time zone, so a time that does not fit the script's run gives way to the script's own.
    """
    follows_date = any(_DATE_OUTPUT.fullmatch(line) for line in printout.above[-2:])
    own_time = printout.at.time or (printout.at.earliest if follows_date else None)
    script_time = run.at.time if run else None
    if script_time and not (own_time and 0 <= own_time - script_time < _MAX_SCRIPT_SECONDS):
        return script_time
    return own_time


def _node_from_names(job: Timeline, names: list[str], log: Source) -> str | None:
    """A container or a login node has a host name of its own, so a name must look like one of the job's nodes."""
    if allocated := next(filter(None, map(job.hosts.allocated, names)), None):
        return allocated
    like_nodes = (name for name in names if not job.workload.nodes or job.hosts.is_named_like_a_node(name))
    return log.stated_node or next(filter(None, map(job.hosts.canonical_name, like_nodes)), None)


def _node_from_label(job: Timeline, printout: Printout, tasks: Collection[int]) -> str | None:
    """`tasks` are all that printed this tool's output. With one task a node, srun numbers them in node order."""
    if not in_window(printout.at, job.scope) and printout.log.log_class == "job":
        return None  # it is from another attempt, which had other nodes
    nodes = job.workload.nodes
    if printout.task is not None and len(tasks) == len(nodes) == max(tasks) + 1:
        return nodes[printout.task]
    # Task numbers are of no other use, since this job step may lay out its tasks differently from the training step.
    node, assumed = job.placement.node_of(printout.rank) if printout.rank is not None else (None, False)
    return None if assumed else node


def _nodes_from_paths(job: Timeline, logs: Collection[Source]) -> dict[Source, str | None]:
    """Finds a node's name in each log's path, once words such as `ibstat` and `captures` are taken out of it."""
    job_logs = {mark.source for mark in job.progress} | {event.source for event in job.events if event.from_job}
    renamed = {
        replace(log, log=_TOOL_NAME.sub("", log.log), log_class="node"): log for log in logs if log not in job_logs
    }
    known_nodes = {source.node for source in job.sources if source.node and source not in logs}
    found = {renamed[each]: node for each, node in job.hosts.nodes_in_paths(list(renamed), known_nodes).items()}
    # If only one log is filed under a node's name, it may be the whole job's log, kept on its first node.
    one_log_per_node = len({log.node for log in job_logs} - {None}) > 1
    found |= {log: log.node if one_log_per_node else log.stated_node for log in logs if log in job_logs}
    return {log: node if node and _is_plausible_node(job, node, log) else None for log, node in found.items()}


def _is_plausible_node(job: Timeline, name: str, log: Source) -> bool:
    if log.stated_node or job.hosts.allocated(name):
        return True
    return job.hosts.is_named_like_a_node(name) if job.workload.nodes else any(map(str.isdigit, name))


def _heading_above(hosts: Hosts, printout: Printout) -> str | None:
    """The host in the prompt or heading above a printout: empty unless it names just one, and None without either."""
    above = [line.strip() for line in printout.above]
    *_, before, last = "", "", *(line for line in above if not _SEPARATOR_LINE.fullmatch(line))
    if prompt := _PROMPT.search(last):
        return "" if _SHOWS_ANOTHER_HOST.search(prompt["command"]) else prompt["host"]
    underlined = any(line.startswith("-----") for line in above[-3:])
    heading = _HOST_HEADING.fullmatch(last)
    if heading and _may_be_a_host(hosts, heading["host"], decorated=underlined or heading["host"] != last):
        # Two host names in a row are the output of `srun hostname`, and not a heading for what follows.
        return "" if _may_be_a_host(hosts, before, decorated=False) else heading["host"]
    return "" if underlined and _HOSTLIST_HEADING.fullmatch(last) else None


def _may_be_a_host(hosts: Hosts, name: str, *, decorated: bool) -> bool:
    known = hosts.allocated(name) or hosts.is_named_like_a_node(name)
    return bool(known or (decorated and _TYPICAL_HOST_NAME.fullmatch(name)))
