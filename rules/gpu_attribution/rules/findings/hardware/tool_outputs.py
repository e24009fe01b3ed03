"""Tells which node a printout is from. Where nothing says so plainly, it is from none."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from gpu_attribution.engine import Evidence, Timeline
from gpu_attribution.engine.conclude.symptoms import quote
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.extract.lines import MAX_QUOTE_BYTES
from gpu_attribution.engine.model.artifacts import Printout, PrintoutLine
from gpu_attribution.engine.model.events import Occurrence, Source
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.rules.parsers.tools.capture_script import Capture, EndOfCapture

_TOOL_WORD = re.compile(
    r"(?<![a-z0-9])(?:nvidia|smi|query|q|topo(?:logy)?|m|nvlink|status|ibstat|turbostat|perf|report|ethtool|counters"
    r"|captures?|before|after)(?![a-z0-9])[-_.]?",
    re.IGNORECASE,
)
_PROMPT = re.compile(r"[\w.-]@(?P<host>[\w.-]+)[: ][^$#]*[$#] (?P<command>.*)")
_RUNS_ELSEWHERE = re.compile(r"\b(?:ssh|srun|mpirun|pdsh|clush|ansible|kubectl|cat|less|more|head|tail)\b")
# As clush -b, dshbak, tail and a loop's echo print it.
_HEADING = re.compile(r"[-=#*>\[ ]*(?:(?i:host(?:name)?|node): )?(?P<host>[A-Za-z][\w.-]*\w)[-=#*<\]: ]*")
_RULE = re.compile(r"[-=#*\s]*")
# The heading of what clush -b gathered from several nodes.
_SEVERAL = re.compile(r"\S*[\[,]\S+(?: \(\d+\))?")
_USUAL_NAME = re.compile(r"[a-z][a-z0-9_-]*\d[a-z]?(?:\.[a-z0-9.-]+)?")


def nodes_in_paths(job: Timeline, logs: Collection[Source]) -> dict[Source, str | None]:
    """A tool's name in a file's is no part of its node's, and a folder of captures is no node."""
    of_job = {mark.source for mark in job.progress} | {event.source for event in job.events if event.from_job}
    renamed = {
        replace(log, log=_TOOL_WORD.sub("", log.log), log_class="node"): log for log in logs if log not in of_job
    }
    named = {source.node for source in job.sources if source.node and source not in logs}
    found = {renamed[each]: node for each, node in job.hosts.nodes_in_paths(list(renamed), named).items()}
    # A job's only log under a node's name may be the whole job's, kept on its first node.
    one_each = len({log.node for log in of_job} - {None}) > 1
    found |= {log: log.node if one_each else log.stated_node for log in logs if log in of_job}
    return {log: node if node and _is_a_node(job, node, log) else None for log, node in found.items()}


def _is_a_node(job: Timeline, name: str, log: Source) -> bool:
    if log.stated_node or job.hosts.allocated(name):
        return True
    return job.hosts.is_named_like_a_node(name) if job.workload.nodes else any(map(str.isdigit, name))


def heading_above(job: Timeline, printout: Printout) -> tuple[bool, str | None]:
    """Whether a prompt or a heading stands above the printout, and the one host that it names."""
    above = [line.strip() for line in printout.above]
    *_, before, last = "", "", *(line for line in above if not _RULE.fullmatch(line))
    if prompt := _PROMPT.search(last):
        return True, None if _RUNS_ELSEWHERE.search(prompt["command"]) else prompt["host"]
    ruled = any(line.startswith("-----") for line in above[-3:])
    if (heading := _HEADING.fullmatch(last)) and _may_be_a_host(job.hosts, heading["host"], last, ruled):
        # After `srun hostname`, the last to answer is not the one that goes on.
        return True, None if _may_be_a_host(job.hosts, before, before, ruled=False) else heading["host"]
    return ruled and bool(_SEVERAL.fullmatch(last)), None


def _may_be_a_host(hosts: Hosts, name: str, line: str, ruled: bool) -> bool:
    set_off = ruled or name != line
    return bool(hosts.allocated(name) or hosts.is_named_like_a_node(name) or (set_off and _USUAL_NAME.fullmatch(name)))


def node_of_label(job: Timeline, printout: Printout, tasks: Collection[int]) -> str | None:
    """`tasks` are all that printed the same tool's output. srun numbers one task a node along the node list."""
    if not in_window(printout.at, job.scope) and printout.log.log_class == "job":
        return None  # another attempt had other nodes
    nodes = job.workload.nodes
    if printout.task is not None and len(tasks) == len(nodes) == max(tasks) + 1:
        return nodes[printout.task]
    # Any other step's tasks need not lie as the training's do.
    node, assumed = job.placement.node_of(printout.rank) if printout.rank is not None else (None, False)
    return None if assumed else node


T = TypeVar("T")
_LONGEST_RUN = 1800
_DATE_ALONE = re.compile(r"(?!.*Timestamp).{0,32}\d\d:\d\d:\d\d.{0,16}")


@dataclass(frozen=True, eq=False)
class Reading(Generic[T]):
    content: T
    printout: Printout
    node: str | None
    time: float | None
    # The run of the capture script that it is part of.
    capture: Capture | None

    @property
    def speaker(self) -> tuple[str, str]:
        """Equal for the readings of one node, named or not."""
        return (self.node, "") if self.node else (self.printout.log.name, self.printout.label)

    def at(self, line: PrintoutLine) -> Occurrence:
        text = " ".join(line.text.split())[:MAX_QUOTE_BYTES]
        return Occurrence(line.number, text.encode(), self.time, self.time, self.time)

    def quote(self, line: PrintoutLine) -> Evidence:
        return quote(self.printout.log, self.at(line))


_placed: WeakKeyDictionary[Timeline, list[Reading[Any]]] = WeakKeyDictionary()


def readings(job: Timeline, kind: type[T]) -> list[Reading[T]]:
    if job not in _placed:
        _placed[job] = list(_place(job))
    return [reading for reading in _placed[job] if isinstance(reading.content, kind)]


def is_foreign(job: Timeline, reading: Reading[Any]) -> bool:
    """Whether it is from a node that the job did not have."""
    return bool(job.workload.nodes and reading.node and not job.hosts.allocated(reading.node))


def _place(job: Timeline) -> Iterator[Reading[Any]]:
    printouts = [artifact.content for artifact in job.artifacts(Printout)]
    in_paths = nodes_in_paths(job, dict.fromkeys(printout.log for printout in printouts))
    tasks: defaultdict[tuple[Source, type], set[int]] = defaultdict(set)
    lanes: defaultdict[tuple[Source, str], list[Printout]] = defaultdict(list)
    for printout in printouts:
        lanes[printout.log, printout.label].append(printout)
        if printout.task is not None:
            tasks[printout.log, type(printout.content)].add(printout.task)

    for (log, label), lane in lanes.items():
        headed, heading = False, None
        for printout, runs in _with_runs(lane):
            run = runs[0] if len(runs) == 1 else None
            capture = run.content if run and isinstance(run.content, Capture) else None
            found = (False, None) if label else heading_above(job, printout)
            # In a job's log, a host's name says nothing of what is printed further down.
            headed, heading = found if found[0] or log.log_class == "job" else (headed, heading)
            names = [name for name in (capture and capture.values.get("node"), printout.host, heading) if name]
            node = _first_node(job, names, log)
            if node is None and (printout.task is not None or printout.rank is not None):
                node = node_of_label(job, printout, tasks[log, type(printout.content)])
            elif node is None and (heading or not headed):
                node = in_paths[log]
            if node is None and len(job.workload.nodes) == 1 and not names:
                node = job.workload.nodes[0]
            mixed = len(runs) > 1 and not label
            yield Reading(printout.content, printout, None if mixed else node, _time(printout, run), capture)


def _with_runs(lane: list[Printout]) -> Iterator[tuple[Printout, list[Printout]]]:
    """Each printout, with the runs of the script that it may be part of: several, if nodes' lines are mixed."""
    runs: list[Printout] = []
    under_way = 0
    for printout in lane:
        if isinstance(printout.content, Capture):
            runs, under_way = [*runs[-1:], printout], under_way + 1
            yield printout, [printout]
        elif isinstance(printout.content, EndOfCapture):
            under_way = max(0, under_way - 1)
            runs = runs if under_way else []
        else:
            yield printout, runs


def _first_node(job: Timeline, names: list[str], log: Source) -> str | None:
    """A container or a login node has a name of its own, which is none of the job's."""
    if allocated := next(filter(None, map(job.hosts.allocated, names)), None):
        return allocated
    like_nodes = (name for name in names if not job.workload.nodes or job.hosts.is_named_like_a_node(name))
    return log.stated_node or next(filter(None, map(job.hosts.canonical_name, like_nodes)), None)


def _time(printout: Printout, run: Printout | None) -> float | None:
    """Its own, or that of a `date` just above it. A tool prints no time zone, so the script's word outranks it."""
    dated = any(_DATE_ALONE.fullmatch(line) for line in printout.above[-2:])
    own, began = printout.at.time or (printout.at.earliest if dated else None), run.at.time if run else None
    return began if began and not (own and 0 <= own - began < _LONGEST_RUN) else own
