"""Tells whether a node's fault could overturn a verdict, and on which nodes. Only such jobs get a second look."""

from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase

from gpu_attribution.blueprint.core.connectors import Question
from gpu_attribution.engine import Coverage, Diagnosis, Timeline
from gpu_attribution.engine.conclude.coverage import late_nodes
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.diagnosis import Symptom
from gpu_attribution.engine.text.wording import listed
from gpu_attribution.rules.correlation.order.lost_gpus import lacked_gpus
from gpu_attribution.rules.correlation.recovery.unconfirmed import UNCONFIRMED

# A fault may have stalled the job before it was stopped, or be all there is to find.
_OPEN_CAUSES = ("unknown", "ambiguous", "scheduler.time_limit", "scheduler.cancelled")


def find_question(
    diagnosis: Diagnosis, timeline: Timeline | None, ruleset: Ruleset, node_logs: Collection[str] = ()
) -> Question | None:
    """None if nothing in a node's log could change the verdict. `node_logs` are the sources that it may rest on."""
    workload = diagnosis.workload
    if diagnosis.cause == "none" or not workload.nodes:
        return None
    roots = [each for each in diagnosis.symptoms if each.role == "root"]
    nodes, earlier = _nodes_in_doubt(diagnosis, roots, ruleset), frozenset[str]()
    if timeline is None:  # a remote engine does not tell whether the job lacked GPUs
        earlier = frozenset(() if diagnosis.sub_domain == "scheduler" else workload.nodes)
    elif lacked_gpus(timeline):
        earlier = frozenset(workload.nodes)
        nodes = nodes if nodes or _accused(diagnosis) else earlier
    rests_on_a_node_log = any(each.source in node_logs for root in roots for each in root.evidence)
    if not (nodes or earlier or _accused(diagnosis) or rests_on_a_node_log):
        return None
    if workload.end is None:
        return Question(earlier=earlier)
    times = [each.last_time for each in roots if each.last_time and not each.time_estimated]
    failed_at = min(max(times, default=workload.end), workload.end).timestamp()
    kernel = next(each for each in diagnosis.coverage if each.collector == "kernel_logs")
    silent = nodes.intersection((*kernel.missing_nodes, *late_nodes(diagnosis.coverage)))
    return Question(
        nodes=nodes | _accused(diagnosis),
        quiet=tuple(node for node in workload.nodes if node in silent),
        failed_at=failed_at,
        earlier=earlier,
    )


def mark_missing_logs(entry: Coverage, diagnosis: Diagnosis, question: Question) -> Coverage:
    """A node in doubt with no file where its log should be, and no kernel log from elsewhere, fails `node_files`."""
    if (entry.collector, entry.source) != ("node_files", None):
        return entry
    absent = set(entry.missing_nodes).difference(late_nodes(diagnosis.coverage))
    if not (nodes := [node for node in question.quiet if node in absent]):
        return entry
    problem = f"files.node_logs finds no log of {listed(nodes)}"
    return replace(entry, status="error", error="; ".join(filter(None, (entry.error, problem))))


def _accused(diagnosis: Diagnosis) -> frozenset[str]:
    drained = (action.node for action in diagnosis.actions if action.kind == "drain_node" and action.node)
    return frozenset((*diagnosis.responsible_nodes, *drained))


def _nodes_in_doubt(diagnosis: Diagnosis, roots: list[Symptom], ruleset: Ruleset) -> frozenset[str]:
    every = frozenset(diagnosis.workload.nodes)
    # A node that is only known to be lost may yet show why.
    if accused := _accused(diagnosis):
        return accused if diagnosis.cause == "host.down" else frozenset()
    if diagnosis.cause in _OPEN_CAUSES or any(finding.id == UNCONFIRMED for finding in diagnosis.findings):
        return every
    if (cause := ruleset.causes.get(diagnosis.cause)) and cause.blames_node:
        return every
    faults = (name for name, cause in ruleset.causes.items() if cause.blames_node)
    reaches = set().union(*(_reaches(name, diagnosis, roots, ruleset) for name in faults))
    if not reaches:
        return frozenset()
    local = "job" not in reaches and roots and all(each.nodes for each in roots)
    return every.intersection(node for each in roots for node in each.nodes) if local else every


def _reaches(fault: str, diagnosis: Diagnosis, roots: list[Symptom], ruleset: Ruleset) -> set[str]:
    """From how far away a fault can produce the verdict's root."""
    kinds = (diagnosis.cause, *(each.name for each in roots))
    explains = ruleset.causes[fault].explains
    return {reach for reach, globs in explains.items() if any(fnmatchcase(k, glob) for glob in globs for k in kinds)}
