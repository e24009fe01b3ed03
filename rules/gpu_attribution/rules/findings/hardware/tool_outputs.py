"""Tells which node a printout is from. Where nothing says so plainly, it is from none."""

import re
from collections.abc import Collection
from dataclasses import replace

from gpu_attribution.engine import Timeline
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.model.artifacts import Printout
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.hosts import Hosts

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
