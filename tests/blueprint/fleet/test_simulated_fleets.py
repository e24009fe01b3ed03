"""A few seeds of what benchmarks/suspects.py measures."""

import sys

import pytest

from helpers.support import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))
from fleet_simulation.trial import in_memory, planted, through_the_store
from fleet_simulation.world import Plan, World

pytestmark = pytest.mark.slow


def test_what_is_planted_among_2000_nodes_is_found():
    world = World(Plan(bad_nodes=10, bad_ports=1, weak_links=1, bad_switches=1), seed=0)
    found, truth = in_memory(world), planted(world)
    assert found.found["node"] <= truth["node"] and len(found.found["node"]) >= 9
    assert (found.found | {"node": truth["node"]}, found.incidents) == (truth, ["file_system", "power", "rack"])


@pytest.mark.parametrize(("crasher", "seed"), [(False, 1), (True, 2), (True, 3)])
def test_a_healthy_fleet_has_no_suspect(crasher, seed):
    assert not any(in_memory(World(Plan(crasher=crasher), seed)).found.values())


def test_the_store_gives_what_the_simulation_does_without_it(any_site):
    plan = Plan(nodes=144, days=14, bad_nodes=2, bad_node_rate=2, bad_ports=1, bad_port_rate=2, weak_links=1)
    stored = through_the_store(World(plan, 0), any_site.database, any_site.folder)
    assert stored == in_memory(World(plan, 0))
    assert stored.found == planted(World(plan, 0))
