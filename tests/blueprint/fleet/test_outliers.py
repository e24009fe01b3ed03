from random import Random

import pytest
from scipy.stats import poisson

from gpu_attribution.blueprint.fleet.suspects import links
from gpu_attribution.blueprint.fleet.suspects.outliers import LATE, UnitFailure, find_outliers
from gpu_attribution.blueprint.fleet.suspects.records import GpuSlots, RepairTimes
from gpu_attribution.blueprint.store.history.links import READING_SECONDS, LinkCount, NvLink
from gpu_attribution.blueprint.store.history.reading import GpuPlacement
from gpu_attribution.blueprint.store.history.repairs import StoredRepair
from gpu_attribution.rules.findings.history import poisson_tail

TIMES = [READING_SECONDS * number for number in range(28)]
RISING = [0] * 18 + [10 * 2**number for number in range(10)]


@pytest.mark.parametrize(("count", "expected"), [(1, 0.001), (3, 0.1), (12, 2.5), (400, 300), (5000, 1)])
def test_the_tail_is_poissons(count, expected):
    assert poisson_tail(count, expected) == pytest.approx(poisson.sf(count - 1, expected), rel=1e-6, abs=1e-300)


def test_healthy_units_that_share_jobs_are_rarely_singled_out():
    exposure, alarms = {str(unit): (1.0, 1.0, 1.0) for unit in range(200)}, 0
    for chance in map(Random, range(100)):
        firsts = [chance.randrange(200) for _ in range(150)]
        units = [[str((first + step) % 200) for step in range(4)] for first in firsts]
        signs = [UnitFailure(n, n * 10**5, str(n), str(n), own, LATE, 3.0) for n, own in enumerate(units)]
        alarms += any(find_outliers(signs, exposure, 200))
    assert alarms <= 2


def weak(series, what="errors", racks=None, slots=(), repairs=(), times=TIMES):
    """The nodes whose links are listed, and whether each is decided."""
    counts = [
        LinkCount(
            time, NvLink("", node, "0000:3b:00", f"GPU-{node}", ""), **{"errors": 0, "recoveries": 0, what: value}
        )
        for node, values in series.items()
        for time, value in zip(times, values, strict=True)
        if value
    ]
    odd = links.find_noisy_links([each for each in counts if each.time >= links.recent_readings(times)[0]], 1000)
    own = [each for each in counts if each.link in odd]
    found = links.find_weak_links(odd, own, times, racks or {}, GpuSlots(slots), RepairTimes(repairs))
    return {each.suspect.nodes[0]: each.decided for each in found}


def test_a_link_is_weak_if_it_rises_and_not_for_a_burst_or_a_steady_rate():
    burst, recovered = [0] * 25 + [1, 10**6, 1], RISING[::-1]
    assert weak({"a": RISING, "b": burst, "c": [500] * 28, "d": recovered, "e": [3] * 28}) == {"a": True, "c": False}


def test_recoveries_must_rise_by_more_than_chance():
    series = {"a": [0] * 22 + [1, 1, 2, 2, 3, 5], "b": [1] + [0] * 22 + [1] * 5, "c": [0] * 27 + [1]}
    assert weak(series, "recoveries") == {"a": True, "b": False}


def test_an_earlier_burst_does_not_hide_a_rise():
    assert weak({"a": [10**6, *RISING[1:]]}) == {"a": True}


def test_one_day_of_readings_is_enough():
    assert weak({"a": [5, 300, 900, 4000]}, times=TIMES[:4]) == {"a": True}


def test_links_that_rise_together_are_not_each_weak():
    assert weak({str(node): RISING for node in range(50)}) == {}
    assert weak(dict.fromkeys("abc", RISING), racks=dict.fromkeys("abc", "rack")) == dict.fromkeys("abc", False)


def test_a_link_that_was_repaired_or_replaced_is_not_weak():
    assert weak({"a": RISING}, repairs=[StoredRepair(1, "", "a", "GPU-a", TIMES[-1], 0, None)]) == {}
    assert (
        weak({"a": RISING}, slots=[GpuPlacement(TIMES[-1] + READING_SECONDS, "", "a", "0000:3b:00", "GPU-new")]) == {}
    )
