"""Chooses whole slices of healthy nodes for a job, and the jobs to preempt if too few nodes are idle.

It also writes the result as flags and commands for the scheduler. They are only shown; nothing here runs them.
"""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import count, pairwise
from typing import Any

from gpu_attribution.blueprint.core.settings.backends import KUEUE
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


@dataclass(frozen=True)
class _DomainCapacity:
    """The free nodes of one domain, and how many further nodes each set of jobs holds together."""

    free: int
    held: Counter[frozenset[str]]

    def free_without(self, jobs: Collection[str]) -> int:
        return self.free + sum(nodes for holders, nodes in self.held.items() if all(job in jobs for job in holders))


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
    holders = [Counter(occupants[node] for node in own if node in occupants) for own in topology.domains.values()]
    capacities = [_DomainCapacity(free=held.pop(frozenset(), 0), held=held) for held in holders]
    free_slices = sum(each.free // size for each in capacities)
    if free_slices < slices:
        costs = {job.id: job.cost for job in topology.jobs if job.kind == "checkpointing"}
        max_slices = sum(each.free_without(costs) // size for each in capacities)
        if max_slices < slices:
            summary = (
                f"No place for {plural(slices, 'slice')} of {size}: there is room for {free_slices:,} on healthy idle "
                f"nodes, and for {max_slices:,} if every checkpointing job were preempted."
            )
            return replace(plan, summary=summary)
        ids, optimal, lower_bound = _cheapest_preemption(capacities, costs, slices, size, seconds)
        jobs = tuple(job for job in topology.jobs if job.id in ids)
        cost = round(sum(job.cost for job in jobs), 2)
        least_cost = cost if optimal else round(min(cost, lower_bound), 2)
        plan = replace(plan, preempt=jobs, cost=cost, optimal=optimal, least_cost=least_cost)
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


def _cheapest_preemption(
    domains: Sequence[_DomainCapacity], costs: Mapping[str, float], slices: int, size: int, seconds: float
) -> tuple[set[str], bool, float]:
    """Returns the jobs to preempt, whether that is optimal, and a lower bound on the cost.

    Preempting every job in `costs` must make room.
    """

    def makes_room(jobs: Collection[str]) -> bool:
        return sum(domain.free_without(jobs) // size for domain in domains) >= slices

    missing = slices - sum(domain.free // size for domain in domains)
    useful = [domain for domain in domains if domain.free_without(costs) // size > domain.free // size]
    jobs = sorted(set[str]().union(*(holders for domain in useful for holders in domain.held)))
    chosen, optimal, lower_bound = _solve(useful, {job: costs[job] for job in jobs}, missing, size, seconds)
    if not makes_room(chosen):  # time ran out before the solver had any plan
        chosen, optimal = set(jobs), False
    # Leave running any job that need not be preempted, the costliest first.
    for job in sorted(chosen, key=lambda job: (-costs[job], job)):
        chosen.remove(job)
        if not makes_room(chosen):
            chosen.add(job)
    return chosen, optimal, lower_bound


def _solve(
    domains: Sequence[_DomainCapacity], costs: Mapping[str, float], missing: int, size: int, seconds: float
) -> tuple[set[str], bool, float]:
    """Solves a mixed-integer program with three kinds of binary variable: a job is preempted; all the jobs on a shared
    node are preempted (`freed`); a domain gains one more slice (`gains`)."""
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import coo_array

    new_variable = count()
    preempted = {job: next(new_variable) for job in costs}
    # Each constraint maps variables to coefficients, and their sum may not be negative.
    constraints: list[dict[int, int]] = []
    all_gains: list[int] = []
    for domain in domains:
        max_gains = min(missing, domain.free_without(costs) // size - domain.free // size)
        nodes_needed = [size - domain.free % size, *[size] * (max_gains - 1)]
        gains = [next(new_variable) for _ in nodes_needed]
        supply = {gain: -nodes for gain, nodes in zip(gains, nodes_needed, strict=True)}
        for holders, nodes in sorted(domain.held.items(), key=lambda item: sorted(item[0])):
            if len(holders) == 1:
                freed = preempted[min(holders)]
            else:
                freed = next(new_variable)
                constraints += [{preempted[job]: 1, freed: -1} for job in sorted(holders)]
            # Capping the supply at what the domain can use tightens the linear relaxation.
            supply[freed] = min(nodes, sum(nodes_needed))
            if domain.free_without(costs) - nodes < domain.free + nodes_needed[0]:  # no slice without these nodes
                constraints.append({freed: 1, gains[0]: -1})
        constraints.append(supply)
        constraints += [{earlier: 1, later: -1} for earlier, later in pairwise(gains)]
        all_gains += gains
    # The last constraint alone has another bound: the gains must add up to the missing slices.
    minimums = [*[0] * len(constraints), missing]
    constraints.append(dict.fromkeys(all_gains, 1))
    variables = next(new_variable)
    cells = [(row, column, value) for row, terms in enumerate(constraints) for column, value in terms.items()]
    rows, columns, values = zip(*cells, strict=True)
    result = milp(
        [*costs.values(), *[0] * (variables - len(costs))],
        constraints=LinearConstraint(coo_array((values, (rows, columns)), shape=(len(minimums), variables)), minimums),
        integrality=1,
        bounds=Bounds(0, 1),
        options={"time_limit": seconds, "mip_rel_gap": 0},
    )
    chosen = set() if result.x is None else {job for job, column in preempted.items() if result.x[column] > 0.5}
    return chosen, result.status == 0, max(0.0, result.mip_dual_bound or 0.0)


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
