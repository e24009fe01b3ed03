"""The commands that go with actions. They are for a person or a script to run: nothing here runs them."""

import shlex
from collections.abc import Sequence

from gpu_attribution.engine.model.diagnosis import Action, Confidence, Workload

KUBERNETES = ("kueue", "kubernetes")


def advise(kind: str, node: str | None, reason: str, label: str, confidence: Confidence, workload: Workload) -> Action:
    command = None
    if node is not None and kind == "drain_node":
        command = drain(node, f"{label}, job {workload.id}" if workload.id else label, workload)
    elif node is not None:
        command = on_node(node, "dmesg -T")
    return Action(kind=kind, node=node, reason=reason, confidence=confidence, command=command)


def drain(node: str, reason: str, workload: Workload) -> str:
    """It may be pasted days later, so it looks first: a node that has a reason, or cannot be read, is left alone."""
    if workload.scheduler in KUBERNETES:
        return shlex.join(["kubectl", "cordon", node])
    update = _update(node, f"State=DRAIN Reason={shlex.quote(reason)}", workload)
    # With -z the whole answer is one record, and no answer is none.
    return f"{show(node, workload)} | grep -qzv Reason= && {update}"


def drain_reason(action: Action) -> str | None:
    """The one that a drain's command gives, whichever release wrote it."""
    words = shlex.split(action.command or "")
    return words[words.index("State=DRAIN") + 1].removeprefix("Reason=") if "State=DRAIN" in words else None


def safe_command(action: Action, workload: Workload) -> str | None:
    """An action's own, except that a drain's is made anew: those of earlier releases overwrite a reason."""
    reason = drain_reason(action) if action.kind == "drain_node" else None
    return drain(action.node, reason, workload) if action.node and reason else action.command


def resume(node: str, reasons: Sequence[str], workload: Workload) -> str:
    """Resuming erases the reason, so it is done only for one of `reasons`."""
    if workload.scheduler in KUBERNETES:
        return shlex.join(["kubectl", "uncordon", node])
    # Slurm follows a reason with who gave it, in brackets.
    ours = shlex.join(word for reason in reasons for word in ("-e", f"Reason={reason} ["))
    return f"{show(node, workload)} | grep -qF {ours} && {_update(node, 'State=RESUME', workload)}"


def show(node: str, workload: Workload) -> str:
    if workload.scheduler in KUBERNETES:
        return shlex.join(["kubectl", "get", "node", node])
    return f"scontrol show node {shlex.quote(node)}{_cluster(workload)}"


def on_node(node: str, command: str) -> str:
    words = command.split()
    return shlex.join(["ssh", "--", node, *([command] if "&&" in words else words)])


def once_out_of_service(node: str, command: str, workload: Workload) -> str:
    """For what would end the jobs on a node."""
    if workload.scheduler in KUBERNETES:
        return f"{show(node, workload)} | grep -q SchedulingDisabled && {on_node(node, command)}"
    state = f"sinfo -hN -n {shlex.quote(node)} -o %T{_cluster(workload)}"
    return f"{state} | grep -qE '^(drained|down)' && {on_node(node, command)}"


def _update(node: str, change: str, workload: Workload) -> str:
    return f"scontrol update NodeName={shlex.quote(node)} {change}{_cluster(workload)}"


def _cluster(workload: Workload) -> str:
    """Clusters that share a login host often share node names too."""
    return f" -M {shlex.quote(workload.cluster)}" if workload.cluster and workload.scheduler in ("slurm", None) else ""
