"""Chooses whole slices of healthy nodes for a job, and the jobs to preempt if there are too few."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.fleet.racks.preemption import Room, cheapest
from gpu_attribution.engine.errors import InputError, WrongCall
from gpu_attribution.engine.text.hostlist import fold
from gpu_attribution.engine.text.wording import listed, natural_order, plural, shorten
from gpu_attribution.rules.findings.racks.domains import largest_slice
from gpu_attribution.rules.parsers.topology.model import RunningJob, Topology


@dataclass(frozen=True)
class Share:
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
    domains: tuple[Share, ...] = ()
    nodes: tuple[str, ...] = ()
    suspects_avoided: tuple[str, ...] = ()
    preempt: tuple[RunningJob, ...] = ()
    # In GPU-hours. If the search ran out of time, `optimal` is false, and no plan costs less than `least_cost`.
    cost: float = 0.0
    optimal: bool = True
    least_cost: float = 0.0


def place_job(
    fleet: Topology, nodes: int, size: int | None = None, partition: str | None = None, seconds: float = 20
) -> JobPlacement:
    _require_states(fleet, partition)
    size = _checked_size(fleet, nodes, size)
    slices, holders = nodes // size, _holders(fleet, partition)
    result = JobPlacement(
        fits=False,
        node_count=nodes,
        slice=size,
        partition=partition,
        as_of=fleet.as_of,
        suspects_avoided=tuple(sorted(fleet.suspects & fleet.node_domains.keys(), key=natural_order)),
        summary="",
    )
    rooms = [_room(members, holders) for members in fleet.domains.values()]
    if (free := sum(room.free // size for room in rooms)) < slices:
        costs = {job.id: job.cost for job in fleet.jobs if job.kind == "checkpointing"}
        if not (choice := cheapest(rooms, costs, slices, size, seconds)):
            most = sum(room.without(costs) // size for room in rooms)
            summary = (
                f"No place for {plural(slices, 'slice')} of {size}: there is room for {free:,} on healthy idle nodes, "
                f"and for {most:,} if every checkpointing job were preempted."
            )
            return replace(result, summary=summary)
        jobs = tuple(job for job in fleet.jobs if job.id in choice.jobs)
        cost = round(sum(job.cost for job in jobs), 2)
        least = cost if choice.optimal else round(min(cost, choice.least_cost), 2)
        result = replace(result, preempt=jobs, cost=cost, optimal=choice.optimal, least_cost=least)
    shares = _packed(fleet, holders, {job.id for job in result.preempt}, slices, size)
    summary = f"{plural(nodes, 'node')} as {plural(slices, 'slice')} of {size}, in {plural(len(shares), 'domain')}"
    if result.preempt:
        summary += f", after preempting {plural(len(result.preempt), 'job')} at a cost of {result.cost:,.1f} GPU-hours"
    summary += "."
    if not result.optimal:
        summary += f" The search stopped at {seconds:g} s: a cheaper plan may exist, but none under {least:,.1f}."
    chosen = tuple(node for share in shares for node in share.nodes)
    return replace(result, fits=True, domains=shares, nodes=chosen, summary=summary)


def _require_states(fleet: Topology, partition: str | None) -> None:
    if not (fleet.domains and fleet.states):
        lacking = "which nodes are idle" if fleet.domains else "any NVLink domain"
        raise InputError(f"{fleet.source} does not give {lacking}; see the state file in docs/how-to/racks.md")
    each_nodes = {own for node in fleet.node_domains if (own := frozenset(fleet.state_of(node).partitions))}
    offered = sorted(frozenset[str]().union(*each_nodes))
    if not partition and offered and not frozenset.intersection(*each_nodes):
        raise WrongCall(f"no partition has all the racks; name one with --partition: {listed(offered, 20)}")
    if partition and offered and partition not in offered:
        raise WrongCall(f"the racks are in no partition {shorten(partition, 80)!r}, but: {listed(offered, 20)}")


def _checked_size(fleet: Topology, nodes: int, size: int | None) -> int:
    room = max(map(len, fleet.domains.values()))
    size = min(size, nodes) if size else largest_slice(nodes, room)
    if size > room:
        raise WrongCall(f"a slice of {size:,} nodes fits no domain; the largest has {room}")
    if nodes % size:
        below = nodes - nodes % size
        raise WrongCall(f"{nodes:,} nodes are not whole slices of {size}; ask for {below:,} or {below + size:,}")
    return size


def _holders(fleet: Topology, partition: str | None) -> dict[str, frozenset[str]]:
    """The nodes that could be had, each with the jobs that would have to leave it."""
    running: defaultdict[str, list[RunningJob]] = defaultdict(list)
    for job in fleet.jobs:
        for node in job.nodes:
            running[node].append(job)
    holders = {}
    for node in fleet.node_domains.keys() - fleet.suspects:
        state, jobs = fleet.state_of(node), running[node]
        # A node in use by no job that we can see cannot be freed.
        known = state.state == "idle" or (state.state == "allocated" and jobs)
        if known and state.serves(partition) and all(job.kind == "checkpointing" for job in jobs):
            holders[node] = frozenset(job.id for job in jobs)
    return holders


def _room(nodes: Collection[str], holders: Mapping[str, frozenset[str]]) -> Room:
    held = Counter(holders[node] for node in nodes if node in holders)
    return Room(held.pop(frozenset(), 0), held)


def _packed(
    fleet: Topology, holders: Mapping[str, frozenset[str]], gone: set[str], slices: int, size: int
) -> tuple[Share, ...]:
    """In as few domains as can be. Among those, one that keeps a spare, and then the tightest fit."""
    free = {
        name: [node for node in nodes if node in holders and holders[node] <= gone]
        for name, nodes in fleet.domains.items()
    }
    taken: dict[str, list[str]] = {}

    def worth(name: str) -> tuple[int, bool, int]:
        fitting = min(slices, len(free[name]) // size)
        left = len(free[name]) - fitting * size
        return fitting, left > 0, -left

    while slices:
        name = max(free, key=worth)
        fitting = worth(name)[0]
        taken[name] = free.pop(name)[: fitting * size]
        slices -= fitting
    return tuple(Share(name, tuple(taken[name])) for name in fleet.domains if name in taken)


_KUEUE = "kueue.x-k8s.io"


@dataclass(frozen=True, kw_only=True)
class SchedulerRequest:
    # One or the other, by the scheduler.
    slurm_flags: list[str] = field(default_factory=list)
    pod_template: dict[str, Any] | None = None
    preempt_commands: list[str] = field(default_factory=list)
    release_commands: list[str] = field(default_factory=list)


def make_scheduler_request(plan: JobPlacement, fleet: Topology, scheduler: str | None, label: str) -> SchedulerRequest:
    if not plan.fits:
        return SchedulerRequest()
    return SchedulerRequest(
        slurm_flags=[] if scheduler == KUEUE else _slurm_flags(plan, fleet),
        pod_template=_pod_template(plan, fleet, label) if scheduler == KUEUE else None,
        preempt_commands=_commands(plan, scheduler, release=False),
        release_commands=_commands(plan, scheduler, release=True),
    )


def _slurm_flags(plan: JobPlacement, fleet: Topology) -> list[str]:
    """Slurm refuses --segment unless it has a block topology of its own."""
    return [
        f"--nodes={plan.node_count}",
        *([f"--segment={plan.slice}"] if fleet.enforced else []),
        *([f"--partition={plan.partition}"] if plan.partition else []),
        f"--nodelist={fold(plan.nodes)}",
    ]


def _pod_template(plan: JobPlacement, fleet: Topology, label: str) -> dict[str, Any]:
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


def _commands(plan: JobPlacement, scheduler: str | None, *, release: bool) -> list[str]:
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
