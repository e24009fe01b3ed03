"""Builds the shell commands of actions, for Slurm or Kubernetes. A person or a script runs them; this never does."""

import shlex
from collections.abc import Sequence

from gpu_attribution.engine.model.diagnosis import DRAIN, Action, Confidence, Workload

KUBERNETES = ("kueue", "kubernetes")


def advise(kind: str, node: str | None, reason: str, label: str, confidence: Confidence, workload: Workload) -> Action:
    """An action with its command. `label` is the short reason that the scheduler records for a drain."""
    command = None
    if node is not None and kind == DRAIN:
        command = drain(node, f"{label}, job {workload.id}" if workload.id else label, workload)
    elif node is not None:
        command = on_node(node, "dmesg -T")
    return Action(kind=kind, node=node, reason=reason, confidence=confidence, command=command)


def drain(node: str, reason: str, workload: Workload) -> str:
    """The command may be pasted days later, so it leaves alone a node that already has a reason or cannot be read."""
    if workload.scheduler in KUBERNETES:
        return shlex.join(["kubectl", "cordon", node])
    update = _update(node, f"State=DRAIN Reason={shlex.quote(reason)}", workload)
    # With -z, grep treats the whole output as one line, and fails if there is no output.
    return f"{show(node, workload)} | grep -qzv Reason= && {update}"


def drain_reason(action: Action) -> str | None:
    """The reason in a drain's command, whichever release wrote the command."""
    words = shlex.split(action.command or "")
    return words[words.index("State=DRAIN") + 1].removeprefix("Reason=") if "State=DRAIN" in words else None


def safe_command(action: Action, workload: Workload) -> str | None:
    """An action's command. A drain's is built again, because some stored ones would overwrite a node's reason."""
    reason = drain_reason(action) if action.is_drain else None
    return drain(action.node, reason, workload) if action.node and reason else action.command


def resume(node: str, reasons: Sequence[str], workload: Workload) -> str:
    """Resuming a node erases its reason, so the command acts only if that is one of `reasons`."""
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
    """A chain of commands is quoted whole, so that all of it runs on the node."""
    words = command.split()
    remote = [command] if "&&" in words else words
    return shlex.join(["ssh", "--", node, *remote])


def once_out_of_service(node: str, command: str, workload: Workload) -> str:
    """Runs a command that would end the jobs on a node, but only if the node is already out of service."""
    if workload.scheduler in KUBERNETES:
        return f"{show(node, workload)} | grep -q SchedulingDisabled && {on_node(node, command)}"
    state = f"sinfo -hN -n {shlex.quote(node)} -o %T{_cluster(workload)}"
    return f"{state} | grep -qE '^(drained|down)' && {on_node(node, command)}"


def _update(node: str, change: str, workload: Workload) -> str:
    return f"scontrol update NodeName={shlex.quote(node)} {change}{_cluster(workload)}"


def _cluster(workload: Workload) -> str:
    """The option that names the cluster. Clusters that share a login host often share node names too."""
    return f" -M {shlex.quote(workload.cluster)}" if workload.cluster and workload.scheduler in ("slurm", None) else ""
