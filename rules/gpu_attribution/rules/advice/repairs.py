"""What follows a drain: an escalation if too many nodes would be drained, else the steps that repair each node."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gpu_attribution.engine import Diagnosis, Event, Timeline
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.model.definitions import Cause, RepairStep
from gpu_attribution.engine.model.diagnosis import ESCALATE, Action, Workload
from gpu_attribution.engine.text.wording import plural, printable
from gpu_attribution.rules.advice import commands
from gpu_attribution.rules.parsers.decoders.tables import by_code

# Less than half of an NVL72 rack, so that the failure of a whole rack is escalated.
MAX_DRAIN_NODES = 8
SHARED_CAUSES = "look for what they share (a switch, power, cooling, an image, a health check)"
# The signature of a node that a person or a script set down.
SET_DOWN = "slurm-node-set-down"
# The ids of the findings that cast doubt on a node's health start with these.
NODE_WARNING_PREFIXES = ("gpu.", "nvlink.", "host.", "network.", "driver.", "fault.")
# A short label for each kind of action that follows a drain.
REPAIR_LABELS = {
    "save_bug_report": "nvidia-bug-report.sh",
    "save_logs": "save its logs",
    "reset_gpu": "reset the GPU",
    "reboot_node": "reboot",
    "inspect_hardware": "inspect the hardware",
    "repair_software": "repair the software",
    "run_diagnostics": "dcgmi diag",
    "test_links": "link test",
    "return_node": "return it",
}

# The reasons that Slurm itself gives a node that it has lost.
_SLURM_DOWN_REASONS = ("Not responding", "Node unexpectedly rebooted")
_RETURN = "Return it to service only when all of that has passed. If someone else's reason holds it, ask them."


def why_too_many(diagnosis: Diagnosis, limit: int | None) -> str | None:
    """The reason to escalate instead of draining, if the diagnosis would drain more than `limit` nodes."""
    limit = MAX_DRAIN_NODES if limit is None else limit
    count = sum(1 for drain in diagnosis.drains if drain.node)
    if count <= limit:
        return None
    return f"{plural(count, 'node')} would be drained, and the limit is {limit}: first {SHARED_CAUSES}."


def escalate(drains: Sequence[Action], reason: str, workload: Workload) -> Iterator[Action]:
    for drain in drains:
        yield replace(drain, kind=ESCALATE, reason=reason, command=commands.show(drain.node or "", workload))


@review
def too_many_to_drain(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Many nodes seldom break at once, and draining them all is costly, so a person must decide."""
    if not (reason := why_too_many(diagnosis, job.scope.max_drain_nodes)):
        return diagnosis
    others = [action for action in diagnosis.actions if not action.is_drain]
    fired = (*diagnosis.rules_fired, "too_many_to_drain")
    escalations = escalate(diagnosis.drains, reason, diagnosis.workload)
    return replace(diagnosis, actions=(*escalations, *others), rules_fired=fired)


@review
def way_back_into_service(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Adds the steps that follow each drain: save the evidence, repair the fault, test, and return the node.

    A node that someone set down, and that shows no fault, is left for that person to return.
    """
    actions: list[Action] = []
    for drain in diagnosis.drains:
        roots = job.in_order(e for e in job.candidates if job.status(e).drain and job.status(e).node == drain.node)
        faults = [root for root in roots if job.causes[root.cause or "unknown"].kind != "node_lost"]
        set_down = next((root for root in roots if root.name == SET_DOWN), None)
        if set_down and not faults:
            actions.append(_ask_who_set_it_down(drain, set_down, diagnosis.workload))
        elif roots:
            actions += _repair_from_events(job, (faults or roots)[0], drain, diagnosis.workload)
    return replace(diagnosis, actions=(*diagnosis.actions, *actions))


def repair_actions(cause: Cause, causes: Mapping[str, Cause], drain: Action, workload: Workload) -> Iterator[Action]:
    """The steps after a drain for a cause that an operator named, where there are no events to refine them."""
    return _as_actions(cause.steps or causes["unknown"].steps, cause, "", drain, workload)


def _ask_who_set_it_down(drain: Action, event: Event, workload: Workload) -> Action:
    message = event.fields.get("message", "no reason given")
    reason = f"{drain.node} was set down ({message}), and may be healthy: ask whoever did that."
    command = drain.node and commands.show(drain.node, workload)
    return replace(drain, kind="collect_evidence", reason=printable(reason), command=command)


def _repair_from_events(job: Timeline, root: Event, drain: Action, workload: Workload) -> Iterator[Action]:
    cause = job.causes[root.cause or "unknown"]
    on_node = [event for event in job.events if event.node == root.node and in_window(event.last, job.scope)]
    # The driver may ask for a reset without saying why. The GPU is then repaired as for a fault of no specific kind.
    asks_for_reset = "needs-reset" in root.tags or root.name == "gpu-needs-reset"
    steps = (job.causes["gpu.fault"] if asks_for_reset else cause).steps or job.causes["unknown"].steps
    if any(map(_needs_reboot, on_node)):
        steps = tuple(step.fallback_step or step for step in steps)
    # Resetting the wrong GPU fixes nothing, so all are reset where several have failed.
    faults = [event for event in on_node if event is root or job.is_node_fault(event)]
    failed_gpus = {event.device for event in faults if event.device and "gpu" in event.tags}
    gpu_option = f"-i {root.device}.0" if failed_gpus == {root.device} else ""
    return _as_actions(steps, cause, gpu_option, drain, workload)


def _needs_reboot(event: Event) -> bool:
    """Whether the driver, or the Xid table, says that a GPU reset is not enough."""
    if "needs-reset" in event.tags and "Reboot" in event.fields.get("kind", ""):
        return True
    row = by_code("xid").get(event.number("code") or 0) if "xid" in event.tags else None
    return row is not None and row["immediate_action"] == "RESTART_BM"


def _as_actions(
    steps: Sequence[RepairStep], cause: Cause, gpu_option: str, drain: Action, workload: Workload
) -> Iterator[Action]:
    node = drain.node
    for step in steps:
        command = step.command.replace("{gpu}", gpu_option)
        if node and step.disrupts:
            command = commands.once_out_of_service(node, command, workload)
        elif node:
            command = commands.on_node(node, command)
        yield replace(drain, kind=step.kind, reason=step.reason, command=command if node else None)
    reasons = [commands.drain_reason(drain) or ""]
    if cause.kind == "node_lost":
        reasons += _SLURM_DOWN_REASONS
    yield replace(drain, kind="return_node", reason=_RETURN, command=node and commands.resume(node, reasons, workload))
