"""Synthetic fleets of racks with jobs on them."""

import random

from gpu_attribution.engine.model.inputs import NodeState
from gpu_attribution.rules.parsers.topology.model import RunningJob, Topology

# Jobs, as nodes in each rack and the number of racks.
MIXED = ((1, 1), (1, 1), (2, 1), (4, 1), (4, 2), (8, 1), (8, 4), (16, 1), (16, 2), (16, 8))
SCATTERED = ((1, 1), (1, 1), (1, 2), (2, 1), (2, 2), (1, 4), (4, 1), (4, 2))


def racks_of(count, size):
    return {f"rack{r}": tuple(f"r{r}-n{n:02}" for n in range(1, size + 1)) for r in range(1, count + 1)}


def fleet_of(domains, jobs=(), out=(), suspects=(), **more):
    busy = {node for job in jobs for node in job.nodes}
    states = {
        node: NodeState("drained" if node in out else "allocated" if node in busy else "idle")
        for nodes in domains.values()
        for node in nodes
    }
    return Topology(domains=domains, states=states, jobs=tuple(jobs), suspects=frozenset(suspects), **more)


def small_fleet(seed):
    """Jobs lie anywhere, so they span racks and share nodes."""
    chance = random.Random(seed)
    domains = {name: nodes[: chance.randint(3, 6)] for name, nodes in racks_of(chance.randint(1, 4), 6).items()}
    nodes = [node for members in domains.values() for node in members]
    jobs = [
        RunningJob(
            id=str(number),
            nodes=tuple(chance.sample(nodes, chance.randint(1, 3))),
            kind=chance.choices(("checkpointing", "interactive", "other"), (10, 1, 1))[0],
            cost=chance.randint(0, 40) / 4,
        )
        for number in range(chance.randint(2, 10))
    ]
    return fleet_of(
        domains, jobs, chance.sample(nodes, chance.randint(0, 1)), chance.sample(nodes, chance.randint(0, 1))
    )


def busy_fleet(seed, racks=128, shapes=MIXED):
    """Nearly full. Jobs of one node may share it."""
    chance, domains = random.Random(seed), racks_of(racks, 18)
    out = {node for nodes in domains.values() for node in nodes if chance.random() < 0.02}
    free = {name: [node for node in nodes if node not in out] for name, nodes in domains.items()}
    jobs = []

    def start(nodes, share=1.0):
        kind = chance.choices(("checkpointing", "interactive", "other"), (18, 1, 1))[0]
        cost = round(4 * len(nodes) * share * chance.uniform(0.2, 1.2), 2)
        jobs.append(RunningJob(id=str(len(jobs)), nodes=tuple(nodes), kind=kind, cost=cost))

    while sum(map(len, free.values())) > racks * 18 * 0.06:
        size, parts = chance.choice(shapes)
        if len(roomy := [name for name in free if len(free[name]) >= size]) >= parts:
            nodes = [free[name].pop() for name in chance.sample(roomy, parts) for _ in range(size)]
            sharing = chance.randint(1, 4) if len(nodes) == 1 else 1
            for _ in range(sharing):
                start(nodes, 1 / sharing)
    return fleet_of(domains, jobs, out)
