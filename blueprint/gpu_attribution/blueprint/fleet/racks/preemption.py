"""Finds the cheapest set of jobs whose preemption makes room for some slices, by mixed-integer programming."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise


@dataclass(frozen=True)
class DomainCapacity:
    """The free nodes of one domain, and how many further nodes each set of jobs holds together."""

    free: int
    held: Counter[frozenset[str]]

    def free_without(self, jobs: Collection[str]) -> int:
        return self.free + sum(nodes for holders, nodes in self.held.items() if all(job in jobs for job in holders))


@dataclass(frozen=True)
class Preemption:
    jobs: frozenset[str]
    # False if the solver ran out of time. No plan costs less than `lower_bound`.
    optimal: bool
    lower_bound: float


def cheapest_preemption(
    domains: Sequence[DomainCapacity], costs: Mapping[str, float], slices: int, size: int, seconds: float
) -> Preemption | None:
    """Returns None if even preempting every job in `costs` would not make room."""

    def makes_room(jobs: Collection[str]) -> bool:
        return sum(domain.free_without(jobs) // size for domain in domains) >= slices

    if not makes_room(costs):
        return None
    missing = slices - sum(domain.free // size for domain in domains)
    useful = [domain for domain in domains if domain.free_without(costs) // size > domain.free // size]
    jobs = sorted(set[str]().union(*(holders for domain in useful for holders in domain.held)))
    chosen, optimal, lower_bound = _solve(useful, {job: costs[job] for job in jobs}, missing, size, seconds)
    if not makes_room(chosen):  # time ran out before the solver had any plan
        chosen, optimal = set(jobs), False
    # Spare any job that the plan can do without, the costliest first.
    for job in sorted(chosen, key=lambda job: (-costs[job], job)):
        chosen.remove(job)
        if not makes_room(chosen):
            chosen.add(job)
    return Preemption(frozenset(chosen), optimal, lower_bound)


def _solve(
    domains: Sequence[DomainCapacity], costs: Mapping[str, float], missing: int, size: int, seconds: float
) -> tuple[set[str], bool, float]:
    """Returns the jobs to preempt, whether that is optimal, and a lower bound on the cost.

    The binary variables are of three kinds: a job is preempted; all the jobs on a shared node are preempted (`freed`);
    a domain gains one more slice (`gains`).
    """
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
