"""What follows from the drains of a verdict: an escalation if they are many, else each node's way back."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpu_attribution.engine import Diagnosis, Event, Timeline
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.model.diagnosis import Action, Workload
from gpu_attribution.engine.text.wording import plural, printable
from gpu_attribution.rules.advice import commands
from gpu_attribution.rules.advice.remedies import Step, steps_for, steps_of

# Under half of an NVL72 rack, so that the failure of a rack escalates.
MAX_DRAIN_NODES = 8
SHARED_CAUSES = "look for what they share (a switch, power, cooling, an image, a health check)"
SET_DOWN = "slurm-node-set-down"

_SLURMS_OWN_REASONS = ("Not responding", "Node unexpectedly rebooted")
_RETURN = "Return it to service only when all of that has passed. If someone else's reason holds it, ask them."


def why_too_many(diagnosis: Diagnosis, limit: int | None) -> str | None:
    limit = MAX_DRAIN_NODES if limit is None else limit
    count = sum(action.kind == "drain_node" and bool(action.node) for action in diagnosis.actions)
    reason = f"{plural(count, 'node')} would be drained, and the limit is {limit}: first {SHARED_CAUSES}."
    return reason if count > limit else None


@review
def too_many_to_drain(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Many nodes seldom break at once, and draining them costs the cluster dearly: a person must decide."""
    if not (reason := why_too_many(diagnosis, job.scope.max_drain_nodes)):
        return diagnosis
    drains = [action for action in diagnosis.actions if action.kind == "drain_node"]
    escalations = [
        replace(each, kind="escalate", reason=reason, command=commands.show(each.node or "", diagnosis.workload))
        for each in drains
    ]
    others = [action for action in diagnosis.actions if action.kind != "drain_node"]
    fired = (*diagnosis.rules_fired, "too_many_to_drain")
    return replace(diagnosis, actions=(*escalations, *others), rules_fired=fired)


@review
def way_back_into_service(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """After a drain: save the evidence, mend what the cause calls for, test, and only then return the node.

    A node that someone set down, and that shows no fault, is theirs to return.
    """
    steps: list[Action] = []
    for drain in (action for action in diagnosis.actions if action.kind == "drain_node"):
        roots = job.in_order(e for e in job.candidates if job.status(e).drain and job.status(e).node == drain.node)
        set_down = next((root for root in roots if root.name == SET_DOWN), None)
        if set_down and all(root.cause == "host.down" for root in roots):
            steps.append(_ask_who_set_it_down(drain, set_down, diagnosis.workload))
        elif roots:
            steps += _way_back(job, drain, next((e for e in roots if e.cause != "host.down"), roots[0]), diagnosis)
    return replace(diagnosis, actions=(*diagnosis.actions, *steps))


def _ask_who_set_it_down(drain: Action, event: Event, workload: Workload) -> Action:
    reason = f"{drain.node} was set down ({event.fields['message']}), and may be healthy: ask whoever did that."
    command = drain.node and commands.show(drain.node, workload)
    return replace(drain, kind="collect_evidence", reason=printable(reason), command=command)


def _way_back(job: Timeline, drain: Action, root: Event, diagnosis: Diagnosis) -> Iterator[Action]:
    own = [event for event in job.events if event.node == root.node and in_window(event.last, job.scope)]
    # A reset of the wrong GPU mends nothing, so where several failed, all are reset.
    gpus = {e.device for e in own if e.device and "gpu" in e.tags and (e is root or job.is_node_fault(e))}
    gpu = f"-i {root.device}.0" if gpus == {root.device} else ""
    return _as_actions(steps_for(root, own), root.cause, gpu, drain, diagnosis.workload)


def way_back_after(cause: str, drain: Action, workload: Workload) -> Iterator[Action]:
    """Where a person names the cause, and no event tells more."""
    return _as_actions(steps_of(cause), cause, "", drain, workload)


def _as_actions(
    steps: Iterable[Step], cause: str | None, gpu: str, drain: Action, workload: Workload
) -> Iterator[Action]:
    node = drain.node
    for step in steps:
        command, plain = None, step.command.format(gpu=gpu)
        if node:
            command = (
                commands.once_out_of_service(node, plain, workload) if step.disrupts else commands.on_node(node, plain)
            )
        yield replace(drain, kind=step.kind, reason=step.reason, command=command)
    reasons = (commands.drain_reason(drain) or "", *(_SLURMS_OWN_REASONS if cause == "host.down" else ()))
    yield replace(drain, kind="return_node", reason=_RETURN, command=node and commands.resume(node, reasons, workload))
