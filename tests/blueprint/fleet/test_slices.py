"""The slice model, against published figures and a simulation."""

import json

import numpy
import pytest

from gpu_attribution.blueprint.fleet.racks.slices import plan_slices
from helpers.command import attribution


def usable(sizes, unavailable):
    return {each.size: each.usable_nodes for each in plan_slices(sizes, unavailable).slices}


def test_the_command_gives_the_published_figures_with_no_configuration_or_store(tmp_path):
    nothing = {"PATH": "", "ATTRIBUTION_CONFIG": str(tmp_path / "missing.toml"), "XDG_DATA_HOME": str(tmp_path)}
    flags = ("--racks", 128, "--nodes-per-rack", 18, "--unavailable", 0.02, "--json")
    code, out, _ = attribution("plan", "slices", *flags, env=nothing)
    found = {each["size"]: each["usable_nodes"] for each in json.loads(out)["slices"]}
    assert (code, list(found), list(tmp_path.iterdir())) == (0, list(range(1, 19)), [])
    assert [found[size] for size in (18, 16, 9, 8)] == [1601.6, 2037.3, 1952.8, 2042.7]
    assert json.loads(out)["best_large_size"] == 16


@pytest.mark.parametrize(("sizes", "unavailable"), [({18: 128}, 0.02), ({18: 60, 9: 40, 17: 3}, 0.1)])
def test_a_seeded_simulation_agrees(sizes, unavailable):
    chance, trials = numpy.random.default_rng(7), 4000
    up = numpy.hstack([(chance.random((trials, racks, n)) >= unavailable).sum(axis=2) for n, racks in sizes.items()])
    for size, expected in usable(sizes, unavailable).items():
        simulated = (up // size * size).sum(axis=1)
        assert abs(simulated.mean() - expected) <= 4 * simulated.std() / trials**0.5 + 0.05


@pytest.mark.parametrize(("unavailable", "best"), [(0, 18), (0.0064, 18), (0.0066, 16)])
def test_whole_racks_win_only_below_the_published_crossover(unavailable, best):
    assert plan_slices({18: 128}, unavailable).best_large_size == best


def test_the_extremes():
    assert (usable({4: 2}, 0), usable({1: 2}, 1)) == ({1: 8, 2: 8, 3: 6, 4: 8}, {1: 0})


@pytest.mark.parametrize(("nodes", "share", "problem"), [(18, "2", "0 to 1"), (18, "nan", "0 to 1"), (999, "0", "576")])
def test_a_wrong_call_is_explained(nodes, share, problem):
    code, _, error = attribution("plan", "slices", "--racks", 1, "--nodes-per-rack", nodes, "--unavailable", share)
    assert code == 2 and problem in error
