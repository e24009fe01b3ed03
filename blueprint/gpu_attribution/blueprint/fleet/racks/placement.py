"""Chooses whole slices of healthy nodes for a job, and the jobs to preempt if too few nodes are idle.

It also writes the result as flags and commands for the scheduler. They are only shown; nothing here runs them.
"""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.fleet.racks.preemption import DomainCapacity, cheapest_preemption
from gpu_attribution.engine.errors import InputError, WrongCall
from gpu_attribution.engine.text.hostlist import fold
from gpu_attribution.engine.text.wording import listed, natural_order, plural, shorten
from gpu_attribution.rules.findings.racks import largest_slice
from gpu_attribution.rules.parsers.topology.model import RunningJob, Topology

_KUEUE_PREFIX = "kueue.x-k8s.io"


@dataclass(frozen=True)
class DomainNodes:
    domain: str
    nodes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class JobPlacement:
    fits: bool
    node_count: int
    slice: int
    partition: str | None
    as_of: datetime | None
    summary: str
    domains: tuple[DomainNodes, ...] = ()
    nodes: tuple[str, ...] = ()
    suspects_avoided: tuple[str, ...] = ()
    preempt: tuple[RunningJob, ...] = ()
    # In GPU-hours. If the search ran out of time, `optimal` is false, and no plan costs less than `least_cost`.
    cost: float = 0.0
    optimal: bool = True
    least_cost: float = 0.0


@dataclass(frozen=True, kw_only=True)
class SchedulerRequest:
    """How to ask for a placement: with `slurm_flags` on Slurm, or with `pod_template` on Kueue."""

    slurm_flags: list[str] = field(default_factory=list)
    pod_template: dict[str, Any] | None = None
    # These also hold the jobs, which would otherwise take their nodes back.
    preempt_commands: list[str] = field(default_factory=list)
    release_commands: list[str] = field(default_factory=list)


def place_job(
    topology: Topology, nodes: int, size: int | None = None, partition: str | None = None, seconds: float = 20
) -> JobPlacement:
    """Places `nodes` nodes in slices of `size`. The search for jobs to preempt stops after `seconds`."""
    _check_topology(topology, partition)
    size = _slice_size(topology, nodes, size)
    slices, occupants = nodes // size, _usable_nodes(topology, partition)
    plan = JobPlacement(
        fits=False,
        node_count=nodes,
        slice=size,
        partition=partition,
        as_of=topology.as_of,
        suspects_avoided=tuple(sorted(topology.suspects & topology.node_domains.keys(), key=natural_order)),
        summary="",
    )
    capacities = [_capacity(members, occupants) for members in topology.domains.values()]
    free_slices = sum(each.free // size for each in capacities)
    if free_slices < slices:
        costs = {job.id: job.cost for job in topology.jobs if job.kind == "checkpointing"}
        choice = cheapest_preemption(capacities, costs, slices, size, seconds)
        if not choice:
            max_slices = sum(each.free_without(costs) // size for each in capacities)
            summary = (
                f"No place for {plural(slices, 'slice')} of {size}: there is room for {free_slices:,} on healthy idle "
                f"nodes, and for {max_slices:,} if every checkpointing job were preempted."
            )
            return replace(plan, summary=summary)
        jobs = tuple(job for job in topology.jobs if job.id in choice.jobs)
        cost = round(sum(job.cost for job in jobs), 2)
        least_cost = cost if choice.optimal else round(min(cost, choice.lower_bound), 2)
        plan = replace(plan, preempt=jobs, cost=cost, optimal=choice.optimal, least_cost=least_cost)
    domains = _pack(topology, occupants, {job.id for job in plan.preempt}, slices, size)
    summary = f"{plural(nodes, 'node')} as {plural(slices, 'slice')} of {size}, in {plural(len(domains), 'domain')}"
    if plan.preempt:
        summary += f", after preempting {plural(len(plan.preempt), 'job')} at a cost of {plan.cost:,.1f} GPU-hours"
    summary += "."
    if not plan.optimal:
        summary += f" The search stopped at {seconds:g} s: a cheaper plan may exist, but none under {least_cost:,.1f}."
    chosen = tuple(node for domain in domains for node in domain.nodes)
    return replace(plan, fits=True, domains=domains, nodes=chosen, summary=summary)


def _check_topology(topology: Topology, partition: str | None) -> None:
    if not (topology.domains and topology.states):
        lacking = "which nodes are idle" if topology.domains else "any NVLink domain"
        raise InputError(f"{topology.source} does not give {lacking}; see the state file in docs/how-to/racks.md")
    memberships = {frozenset(topology.state_of(node).partitions) for node in topology.node_domains} - {frozenset()}
    partitions = sorted(frozenset[str]().union(*memberships))
    if not partition and partitions and not frozenset.intersection(*memberships):
        raise WrongCall(f"no partition has all the racks; name one with --partition: {listed(partitions, 20)}")
    if partition and partitions and partition not in partitions:
        raise WrongCall(f"the racks are in no partition {shorten(partition, 80)!r}, but: {listed(partitions, 20)}")


def _slice_size(topology: Topology, nodes: int, wanted: int | None) -> int:
    largest_domain = max(map(len, topology.domains.values()))
    size = min(wanted, nodes) if wanted else largest_slice(nodes, largest_domain)
    if size > largest_domain:
        raise WrongCall(f"a slice of {size:,} nodes fits no domain; the largest has {largest_domain}")
    if nodes % size:
        below = nodes - nodes % size
        raise WrongCall(f"{nodes:,} nodes are not whole slices of {size}; ask for {below:,} or {below + size:,}")
    return size


def _usable_nodes(topology: Topology, partition: str | None) -> dict[str, frozenset[str]]:
    """Maps each node that is idle or could be freed to the ids of the jobs that would have to leave it."""
    running: defaultdict[str, list[RunningJob]] = defaultdict(list)
    for job in topology.jobs:
        for node in job.nodes:
            running[node].append(job)
    occupants = {}
    for node in topology.node_domains.keys() - topology.suspects:
        state, jobs = topology.state_of(node), running[node]
        # An allocated node whose jobs we cannot see cannot be freed.
        accounted_for = state.state == "idle" or (state.state == "allocated" and jobs)
        if accounted_for and state.serves(partition) and all(job.kind == "checkpointing" for job in jobs):
            occupants[node] = frozenset(job.id for job in jobs)
    return occupants


def _capacity(nodes: Collection[str], occupants: Mapping[str, frozenset[str]]) -> DomainCapacity:
    held = Counter(occupants[node] for node in nodes if node in occupants)
    return DomainCapacity(held.pop(frozenset(), 0), held)


def _pack(
    topology: Topology, occupants: Mapping[str, frozenset[str]], preempted: set[str], slices: int, size: int
) -> tuple[DomainNodes, ...]:
    """Uses as few domains as possible. Among equals, it prefers one that keeps a spare, then the tightest fit."""
    free = {
        name: [node for node in nodes if node in occupants and occupants[node] <= preempted]
        for name, nodes in topology.domains.items()
    }
    taken: dict[str, list[str]] = {}

    def preference(name: str) -> tuple[int, bool, int]:
        fitting = min(slices, len(free[name]) // size)
        spares = len(free[name]) - fitting * size
        return fitting, spares > 0, -spares

    while slices:
        name = max(free, key=preference)
        fitting = preference(name)[0]
        taken[name] = free.pop(name)[: fitting * size]
        slices -= fitting
    return tuple(DomainNodes(name, tuple(taken[name])) for name in topology.domains if name in taken)


def make_scheduler_request(
    plan: JobPlacement, topology: Topology, scheduler: str | None, label: str
) -> SchedulerRequest:
    if not plan.fits:
        return SchedulerRequest()
    return _kueue_request(plan, topology, label) if scheduler == KUEUE else _slurm_request(plan, topology)


def _slurm_request(plan: JobPlacement, topology: Topology) -> SchedulerRequest:
    flags = [f"--nodes={plan.node_count}"]
    if topology.enforced:  # Slurm refuses --segment unless it has a block topology of its own
        flags.append(f"--segment={plan.slice}")
    if plan.partition:
        flags.append(f"--partition={plan.partition}")
    flags.append(f"--nodelist={fold(plan.nodes)}")
    ids = ",".join(job.id for job in plan.preempt)
    return SchedulerRequest(
        slurm_flags=flags,
        preempt_commands=[shlex.join(["scontrol", "requeuehold", ids])] if ids else [],
        release_commands=[shlex.join(["scontrol", "release", ids])] if ids else [],
    )


def _kueue_request(plan: JobPlacement, topology: Topology, label: str) -> SchedulerRequest:
    """The template assumes one pod for each node."""
    if topology.scheduler == KUEUE and not topology.enforced:
        annotations = {}  # the nodes lack the label, so only the affinity keeps the slices whole
    elif plan.slice == plan.node_count:
        annotations = {f"{_KUEUE_PREFIX}/podset-required-topology": label}
    else:
        annotations = {
            f"{_KUEUE_PREFIX}/podset-slice-required-topology": label,
            f"{_KUEUE_PREFIX}/podset-slice-size": str(plan.slice),
        }
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": list(plan.nodes)}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    return SchedulerRequest(
        pod_template={"metadata": {"annotations": annotations}, "spec": {"affinity": affinity}},
        preempt_commands=[_patch_workload(job, active=False) for job in plan.preempt],
        release_commands=[_patch_workload(job, active=True) for job in plan.preempt],
    )


def _patch_workload(job: RunningJob, *, active: bool) -> str:
    namespace, _, name = job.id.rpartition("/")
    target = [name, "-n", namespace] if namespace else [name]
    patch = json.dumps({"spec": {"active": active}})
    return shlex.join(["kubectl", "patch", "workload", *target, "--type=merge", "-p", patch])
