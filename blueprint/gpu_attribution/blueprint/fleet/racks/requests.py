"""A placement in a scheduler's own words. They are for a person or a script to use: nothing here runs them."""

import json
import shlex
from dataclasses import dataclass, field
from typing import Any

from gpu_attribution.blueprint.core.settings.kueue import KUEUE
from gpu_attribution.blueprint.fleet.racks.placement import Placement
from gpu_attribution.engine.text.hostlist import fold
from gpu_attribution.rules.findings.racks.topology import Topology

_KUEUE = "kueue.x-k8s.io"


@dataclass(frozen=True, kw_only=True)
class Advice:
    # One or the other, by the scheduler.
    slurm_flags: list[str] = field(default_factory=list)
    pod_template: dict[str, Any] | None = None
    preempt_commands: list[str] = field(default_factory=list)
    release_commands: list[str] = field(default_factory=list)


def advice(plan: Placement, fleet: Topology, scheduler: str | None, label: str) -> Advice:
    if not plan.fits:
        return Advice()
    return Advice(
        slurm_flags=[] if scheduler == KUEUE else _slurm_flags(plan, fleet),
        pod_template=_pod_template(plan, fleet, label) if scheduler == KUEUE else None,
        preempt_commands=_commands(plan, scheduler, release=False),
        release_commands=_commands(plan, scheduler, release=True),
    )


def _slurm_flags(plan: Placement, fleet: Topology) -> list[str]:
    """Slurm refuses --segment unless it has a block topology of its own."""
    return [
        f"--nodes={plan.node_count}",
        *([f"--segment={plan.slice}"] if fleet.enforced else []),
        *([f"--partition={plan.partition}"] if plan.partition else []),
        f"--nodelist={fold(plan.nodes)}",
    ]


def _pod_template(plan: Placement, fleet: Topology, label: str) -> dict[str, Any]:
    """For one pod a node. Without the label on the nodes, the affinity alone keeps the slices whole."""
    if plan.slice == plan.node_count:
        annotations = {f"{_KUEUE}/podset-required-topology": label}
    else:
        annotations = {
            f"{_KUEUE}/podset-slice-required-topology": label,
            f"{_KUEUE}/podset-slice-size": str(plan.slice),
        }
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": list(plan.nodes)}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    usable = fleet.enforced or fleet.scheduler != KUEUE
    return {"metadata": {"annotations": annotations if usable else {}}, "spec": {"affinity": affinity}}


def _commands(plan: Placement, scheduler: str | None, *, release: bool) -> list[str]:
    """The jobs are held, or they would take the nodes back."""
    ids = [job.id for job in plan.preempt]
    if scheduler != KUEUE:
        return [shlex.join(["scontrol", "release" if release else "requeuehold", ",".join(ids)])] if ids else []
    patch = json.dumps({"spec": {"active": release}})
    return [
        shlex.join(
            ["kubectl", "patch", "workload", name, *["-n", namespace] * bool(namespace), "--type=merge", "-p", patch]
        )
        for namespace, _, name in (each.rpartition("/") for each in ids)
    ]
