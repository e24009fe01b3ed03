"""Finds the units (nodes, GPUs, ports, switches) that fail more than their exposure explains.

A unit's odds are how much likelier its record is if it has a fault than if it is healthy, averaged over faults of
several sizes. A healthy unit reaches odds of x with a chance of at most 1/x, however units share jobs, and in practice
far less often. So the odds must be as high as the units are many; docs/how-to/suspects.md has the rate of false alarms.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A failure names the unit; or names none, and came later than a job's first minutes; or came within them.
NAMED, LATE, EARLY = 0, 1, 2
FIRST_MINUTES = 600

# How many failures a fault may add, and how they may be divided among the three kinds.
_EXTRA = np.array([4, 8, 16, 32, 64, 128])
_SHARES = np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.5, 0.5, 0), (0, 0.5, 0.5), (0.5, 0.25, 0.25)])
_FEWEST_ODDS = 1000
# A unit is singled out only if it explains the failures 20 times better than any other would.
_MARGIN = math.log(20)
# One fault ends the jobs that share a node, and those that are sent there next; its user resubmits for longer.
_ONE_FAULT, _ONE_USERS_TRIES = 1800, 3 * 3600
# A healthy unit's failures, each weighed by 1/expected, add up to about 1. One source may bring this much of that;
# beyond it, only two of its jobs count, and of the strongest such source only one.
_ORDINARY, _MOST_OF_ONE_SOURCE = 0.6, 2

Floats = NDArray[np.float64]
# What each kind's rate is multiplied by.
Exposure = tuple[float, float, float]


class UnitFailure(NamedTuple):
    """A failure that counts against any one of some units."""

    attempt: int
    time: int
    user: str
    family: str
    units: Sequence[str]
    kind: int
    # How often such a thing befalls a healthy unit, for each part of its exposure.
    rate: float
    # What else may be behind it again and again: the user's program, or one host of a switch.
    sources: tuple[str, ...] = ()


class Outlier(NamedTuple):
    # Several if the evidence cannot tell them apart.
    units: tuple[str, ...]
    # Those that were counted, and all of them.
    counted: list[UnitFailure]
    signs: list[UnitFailure]


def find_outliers(signs: Sequence[UnitFailure], exposure: Mapping[str, Exposure], tested: int) -> Iterator[Outlier]:
    """The strongest first. Failures in its jobs are then to be expected, and say little against its neighbours."""
    needed, signs = math.log(max(_FEWEST_ODDS, tested)), list(signs)
    own = _candidates(signs, exposure, needed - _MARGIN)

    def weigh(unit: str) -> float:
        return _log_odds(_separate([signs[index] for index in own[unit]], exposure[unit]), exposure[unit])

    scores = {unit: weigh(unit) for unit in sorted(own)}
    while scores and (best := scores[leader := max(scores, key=scores.__getitem__)]) >= needed:
        del scores[leader]
        shown, tied, work = [signs[index] for index in own[leader]], [leader], exposure[leader]
        weights = {index: 1 / (signs[index].rate * work[signs[index].kind] + 1) for index in own[leader]}
        counts = Counter(sign.kind for sign in shown)
        for index, sign in zip(own[leader], shown, strict=True):
            signs[index] = sign._replace(rate=sign.rate + counts[sign.kind] / work[sign.kind])
        for unit in [unit for unit in scores if not weights.keys().isdisjoint(own[unit])]:
            before, scores[unit] = scores[unit], weigh(unit)
            alike = 2 * sum(weights.get(index, 0) for index in own[unit]) >= sum(weights.values())
            if alike and before > best - _MARGIN and scores[unit] < needed:
                tied.append(unit)
        yield Outlier(tuple(tied), _separate(shown, work), shown)


def _candidates(signs: Sequence[UnitFailure], exposure: Mapping[str, Exposure], needed: float) -> dict[str, list[int]]:
    """The units whose odds suffice with every repeat counted, and the indexes of their signs."""
    if not signs or not exposure:
        return {}
    names = list(exposure)
    numbers = defaultdict(lambda: -1, {name: number for number, name in enumerate(names)})
    units = np.fromiter(map(numbers.__getitem__, chain.from_iterable(sign.units for sign in signs)), np.int64)
    of_sign = np.repeat(np.arange(len(signs)), [len(sign.units) for sign in signs])
    units, of_sign = units[units >= 0], of_sign[units >= 0]
    kinds = np.array([sign.kind for sign in signs])[of_sign]
    expected = np.array([sign.rate for sign in signs])[of_sign] * np.array(list(exposure.values()))[units, kinds]
    passed = np.flatnonzero(_mixed(3 * units + kinds, expected, len(names)) >= needed)
    return {names[number]: of_sign[units == number].tolist() for number in passed}


def _log_odds(signs: Sequence[UnitFailure], exposure: Exposure) -> float:
    kinds = np.array([sign.kind for sign in signs], np.int64)
    return float(_mixed(kinds, np.array([sign.rate * exposure[sign.kind] for sign in signs]), 1)[0])


def _mixed(cells: NDArray[np.int64], expected: Floats, units: int) -> Floats:
    """Each failure multiplies the odds by 1 + extra/expected; that so many were due divides them by e^extra."""
    extras = _EXTRA[:, None, None] * _SHARES
    sizes, where = np.unique(extras, return_inverse=True)
    sums = np.stack([np.bincount(cells, np.log1p(size / expected), 3 * units).reshape(units, 3) for size in sizes])
    logs = sums[where.reshape(extras.shape), :, np.arange(3)].sum(axis=2) - _EXTRA[:, None, None]
    mean: Floats = np.logaddexp.reduce(logs.reshape(-1, units)) - math.log(len(_EXTRA) * len(_SHARES))
    return mean


def _separate(signs: Sequence[UnitFailure], exposure: Exposure) -> list[UnitFailure]:
    """Without the repeats of one fault, and with no source left able to convict a unit alone."""
    kept, last = [], -math.inf
    last_of: dict[str, int] = {}
    for sign in sorted(signs, key=lambda sign: (sign.time, sign.attempt)):
        if sign.time - last >= _ONE_FAULT and sign.time - last_of.get(sign.user, -math.inf) >= _ONE_USERS_TRIES:
            kept.append(sign)
            last = last_of[sign.user] = sign.time
    families: defaultdict[str, list[str]] = defaultdict(list)
    weights: defaultdict[str, float] = defaultdict(float)
    capped = []
    for sign in sorted(kept, key=lambda sign: sign.rate * exposure[sign.kind]):
        weight = 1 / max(sign.rate * exposure[sign.kind], 1e-9)
        if all(
            weights[source] + weight <= _ORDINARY
            or (len(families[source]) < _MOST_OF_ONE_SOURCE and sign.family not in families[source])
            for source in sign.sources
        ):
            capped.append(sign)
            for source in sign.sources:
                families[source].append(sign.family)
                weights[source] += weight
    heavy = {source for source, weight in weights.items() if weight > _ORDINARY and len(families[source]) > 1}
    if strongest := next((sign for sign in capped if not heavy.isdisjoint(sign.sources)), None):
        capped.remove(strongest)
    return capped
