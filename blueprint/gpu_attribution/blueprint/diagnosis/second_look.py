"""Decides whether a fault in a node's log could overturn a verdict, and on which nodes to search for one."""

from collections.abc import Collection
from dataclasses import replace

from gpu_attribution.blueprint.core.connectors import Question
from gpu_attribution.engine import Coverage, Diagnosis, Timeline
from gpu_attribution.engine.conclude.coverage import kernel_log_coverage, late_nodes
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.text.wording import listed
from gpu_attribution.rules.correlation.reprints import UNCONFIRMED
from gpu_attribution.rules.correlation.root_cause import missing_gpu_errors


def find_question(
    diagnosis: Diagnosis, timeline: Timeline | None, ruleset: Ruleset, node_logs: Collection[str] = ()
) -> Question | None:
    """None if nothing in a node's log could change the verdict. `node_logs` names the nodes' files that were read."""
    workload = diagnosis.workload
    if diagnosis.cause == "none" or not workload.nodes:
        return None
    blamed = frozenset((*diagnosis.responsible_nodes, *diagnosis.drained_nodes))
    in_doubt = _find_nodes_in_doubt(diagnosis, blamed, ruleset)
    # The nodes to search for a GPU that was lost before the job.
    earlier: frozenset[str] = frozenset()
    if timeline is None:
        # A remote engine does not say whether the job lacked GPUs, so it is assumed that it may have.
        if diagnosis.sub_domain != "scheduler":
            earlier = frozenset(workload.nodes)
    elif missing_gpu_errors(timeline):
        earlier = frozenset(workload.nodes)
        if not (in_doubt or blamed):
            in_doubt = earlier
    rests_on_a_node_log = any(quote.source in node_logs for root in diagnosis.roots for quote in root.evidence)
    if not (in_doubt or earlier or blamed or rests_on_a_node_log):
        return None
    if workload.end is None:
        return Question(earlier=earlier)
    times = [root.last_time for root in diagnosis.roots if root.last_time and not root.time_estimated]
    failed_at = min(max(times, default=workload.end), workload.end)
    uncovered = {*kernel_log_coverage(diagnosis.coverage).missing_nodes, *late_nodes(diagnosis.coverage)}
    return Question(
        nodes=in_doubt | blamed,
        quiet=tuple(node for node in workload.nodes if node in in_doubt and node in uncovered),
        failed_at=failed_at.timestamp(),
        earlier=earlier,
    )


def mark_missing_logs(entry: Coverage, diagnosis: Diagnosis, question: Question) -> Coverage:
    """Makes `node_files` an error if a node in doubt has no file there, and no kernel log from elsewhere."""
    if (entry.collector, entry.source) != ("node_files", None):
        return entry
    absent = set(entry.missing_nodes).difference(late_nodes(diagnosis.coverage))
    nodes = [node for node in question.quiet if node in absent]
    if not nodes:
        return entry
    problem = f"files.node_logs finds no log of {listed(nodes)}"
    return replace(entry, status="error", error="; ".join(filter(None, (entry.error, problem))))


def _find_nodes_in_doubt(diagnosis: Diagnosis, blamed: frozenset[str], ruleset: Ruleset) -> frozenset[str]:
    all_nodes = frozenset(diagnosis.workload.nodes)
    cause = ruleset.causes.get(diagnosis.cause)
    if blamed:
        # The log of a node that is only known to be lost may yet show why.
        return blamed if cause and cause.kind == "node_lost" else frozenset()
    is_unconfirmed = any(finding.id == UNCONFIRMED for finding in diagnosis.findings)
    if is_unconfirmed or (cause and (cause.may_hide_fault or cause.blames_node)):
        return all_nodes
    roots = diagnosis.roots
    effects = (diagnosis.cause, *(root.name for root in roots))
    node_faults = [fault for fault in ruleset.causes.values() if fault.blames_node]
    reaches = {reach for fault in node_faults for reach in fault.reaches(effects)}
    if not reaches:
        return frozenset()
    if "job" not in reaches and roots and all(root.nodes for root in roots):
        return all_nodes.intersection(node for root in roots for node in root.nodes)
    return all_nodes
