"""Placements and preemption plans, against brute force."""

from collections import Counter
from itertools import combinations

import pytest

from gpu_attribution.blueprint.fleet.racks.placement import place_job
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.inputs import NodeState
from gpu_attribution.rules.parsers.topology.model import RunningJob, Topology
from helpers.builders.rack_fleets import busy_fleet, fleet_of, racks_of, small_fleet


def usable_after(fleet, gone):
    held = {node for job in fleet.jobs if job not in gone for node in job.nodes}
    return {node for node, each in fleet.states.items() if each.state != "drained"} - held - fleet.suspects


def least_cost(fleet, slices, size):
    jobs = [job for job in fleet.jobs if job.kind == "checkpointing"]
    costs = []
    for gone in (each for count in range(len(jobs) + 1) for each in combinations(jobs, count)):
        usable = usable_after(fleet, gone)
        if sum(len(usable.intersection(nodes)) // size for nodes in fleet.domains.values()) >= slices:
            costs.append(sum(job.cost for job in gone))
    return min(costs, default=None)


def assert_sound(fleet, plan):
    assert len(set(plan.nodes)) == plan.node_count and set(plan.nodes) <= usable_after(fleet, plan.preempt)
    assert all(count % plan.slice == 0 for count in Counter(map(fleet.domain_of, plan.nodes)).values())
    assert all(job.kind == "checkpointing" and set(job.nodes) & set(plan.nodes) for job in plan.preempt)


def test_plans_match_brute_force():
    outcomes = Counter()
    for seed in range(400):
        fleet, slices, size = small_fleet(seed), 1 + seed % 3, 1 + seed // 3 % 3
        plan, least = place_job(fleet, slices * size, size), least_cost(fleet, slices, size)
        assert (plan.cost if plan.fits else None, plan.optimal) == (least, True), seed
        if plan.fits:
            assert_sound(fleet, plan)
        outcomes[plan.fits, min(len(plan.preempt), 2)] += 1
    assert len(outcomes) == 4 and min(outcomes.values()) > 30


def test_one_job_across_two_racks_can_be_cheaper_than_each_racks_cheapest():
    def job(name, cost, *nodes):
        return RunningJob(id=name, nodes=nodes, kind="checkpointing", cost=cost)

    jobs = [job("wide", 5, "r1-n01", "r2-n01"), job("a", 3, "r3-n01"), job("b", 3, "r4-n01")]
    assert [each.id for each in place_job(fleet_of(racks_of(4, 2), jobs), 4, 2).preempt] == ["wide"]


def test_a_node_in_use_by_a_hidden_job_is_not_taken():
    seen = fleet_of(racks_of(1, 2), [RunningJob(id="1", nodes=("r1-n01",), kind="checkpointing")])
    hidden = Topology(domains=seen.domains, states=seen.states)
    assert (place_job(seen, 2).fits, place_job(hidden, 2).fits) == (True, False)


def test_a_job_gets_the_fewest_racks_and_the_tightest_that_keeps_a_spare():
    out = ["r2-n01", "r2-n02", "r3-n01", "r3-n02", "r3-n03", "r3-n04"]
    fleet = fleet_of(racks_of(3, 8), out=out)
    assert [[each.domain for each in place_job(fleet, nodes, 4).domains] for nodes in (4, 8)] == [["rack2"], ["rack1"]]


def test_a_job_is_kept_within_one_partition():
    domains = racks_of(2, 2)
    states = {node: NodeState("idle", None, (f"p-{name}",)) for name, nodes in domains.items() for node in nodes}
    fleet = Topology(domains=domains, states=states)
    assert (place_job(fleet, 2, 2, "p-rack2").nodes, place_job(fleet, 4, 2, "p-rack2").fits) == (
        domains["rack2"],
        False,
    )
    for partition in (None, "typo"):
        with pytest.raises(WrongCall, match="p-rack1, p-rack2"):
            place_job(fleet, 2, 2, partition)


def test_a_search_that_runs_out_of_time_says_so_and_still_gives_a_sound_plan():
    fleet = busy_fleet(1, racks=32)
    hurried, best = place_job(fleet, 64, 16, seconds=0), place_job(fleet, 64, 16, seconds=600)
    assert_sound(fleet, hurried)
    assert (hurried.optimal, best.optimal) == (False, True) and "a cheaper plan may exist" in hurried.summary
    assert hurried.least_cost <= best.cost <= hurried.cost


@pytest.mark.parametrize(("nodes", "size", "problem"), [(20, 16, "ask for 16 or 32"), (38, 19, "largest has 18")])
def test_an_impossible_shape_is_a_wrong_call(nodes, size, problem):
    with pytest.raises(WrongCall, match=problem):
        place_job(fleet_of(racks_of(4, 18)), nodes, size)
