"""The statistics that find the units (nodes, GPUs, ports, switches) that fail more than their exposure explains.

A unit's score is a Bayes factor: how much likelier its failures are if it is faulty than if it is healthy, averaged
over faults of several sizes. A healthy unit reaches a factor of x with a probability of at most 1/x, however the units
share jobs, and in practice far less often. So the threshold is the number of units that are tested.
docs/how-to/suspects.md gives the measured rate of false alarms.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_attribution.blueprint.core.periods import DAY, HOUR, as_datetime
from gpu_attribution.blueprint.fleet.suspects.model import Detection, Suspect
from gpu_attribution.blueprint.store.history.reading import StoredFailure, Usage
from gpu_attribution.engine.text.wording import plural

# The kinds of failure. NAMED ones name the unit. Of the others, EARLY ones come as the job starts, and LATE ones after.
NAMED, LATE, EARLY = 0, 1, 2
_EARLY_SECONDS = 600

# The faults that are averaged over: how many failures a fault adds, and how those are divided among the three kinds.
_FAULT_SIZES = np.array([4, 8, 16, 32, 64, 128])
_KIND_SHARES = np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.5, 0.5, 0), (0, 0.5, 0.5), (0.5, 0.25, 0.25)])
_MIN_BAYES_FACTOR = 1000
# A unit is named alone only if it explains the failures 20 times better than any other unit does.
_MARGIN = math.log(20)
# Failures this close together are one fault, which ends the jobs on a node and those that are sent there next.
_SAME_FAULT_SECONDS = 1800
# One user's failures are repeats for longer, because the user resubmits.
_RESUBMIT_SECONDS = 3 * HOUR
# A healthy unit's failures, each weighted by 1/expected, add up to about 1. One confounder may contribute this much.
_MAX_CONFOUNDER_WEIGHT = 0.6
# Beyond that weight, only this many of a confounder's jobs count, and one fewer for the strongest such confounder.
_MAX_CONFOUNDER_JOBS = 2
# Until a fleet has a record of its own, it is assumed to match the published ones: one fault in 200 node-days.
_PRIOR_SECONDS = 200 * DAY

Floats = NDArray[np.float64]
# For each kind of failure, the amount of work that its rate is multiplied by.
Exposure = tuple[float, float, float]


class UnitFailure(NamedTuple):
    """A failure that any one of `units` may have caused."""

    attempt: int
    time: int
    user: str
    # What the tasks of an array and the attempts of a job have in common.
    family: str
    units: Sequence[str]
    kind: int
    # How often a healthy unit fails in this way, per unit of exposure.
    rate: float
    # What else could cause it again and again: the user's program, or one host of a switch.
    confounders: tuple[str, ...] = ()


class Outlier(NamedTuple):
    """A unit that fails too often; or several, if the evidence cannot tell them apart."""

    units: tuple[str, ...]
    # The failures without their repeats, and all of them.
    counted: list[UnitFailure]
    failures: list[UnitFailure]

    @property
    def users(self) -> int:
        return len({each.user for each in self.counted})

    def detection(self, cluster: str, expected: float, *, decided: bool = True, **fields: Any) -> Detection:
        """A suspect with this outlier's counts and times. `fields` are the suspect's other fields."""
        times = [each.time for each in self.failures]
        suspect = Suspect(
            cluster=cluster or None,
            count=len(self.counted),
            expected=round(expected, 3),
            users=self.users,
            first_time=as_datetime(min(times)),
            last_time=as_datetime(max(times)),
            **fields,
        )
        return Detection(suspect, [each.attempt for each in self.failures], decided)

    def describe(self, noun: str, expected: float) -> str:
        usual = "almost none" if expected < 0.05 else f"{expected:.1f}"
        count = plural(len(self.counted), f"separate {noun}")
        return f"{count} in the jobs of {plural(self.users, 'user')}, where its peers have {usual} in as much work"


class PeerRates:
    """How often failures name a healthy unit. A unit's own are left out, or they would raise its expected rate."""

    def __init__(
        self, failures: Iterable[tuple[Sequence[str], bool]], usage: Mapping[str, Usage], units_per_entry: int = 1
    ) -> None:
        """A failure is its units and whether it was early. An entry of `usage` stands for `units_per_entry` units."""
        self._of_unit: Counter[str] = Counter()
        self._early_of_unit: Counter[str] = Counter()
        self._total = self._total_early = 0
        for units, early in failures:
            # A failure that names a unit along with its neighbours is left out of that unit's comparison altogether.
            for unit in units:
                self._of_unit[unit] += len(units)
            self._total += len(units)
            if early:
                self._early_of_unit.update(dict.fromkeys(units, len(units)))
                self._total_early += len(units)
        self._seconds = units_per_entry * sum(each.seconds for each in usage.values())
        self._jobs = units_per_entry * sum(each.jobs for each in usage.values())
        self._prior_seconds = units_per_entry * _PRIOR_SECONDS

    def rate(self, unit: str, usage: Usage, early: bool) -> float:
        """Failures per second of `exposure_of(usage)`. Early failures may also scale with the number of jobs."""
        others = self._total - self._of_unit[unit]
        seconds = max(self._seconds - usage.seconds, DAY)
        rate = max(others / seconds, (others + 1) / (seconds + self._prior_seconds))
        if not early:
            return rate
        per_job = (self._total_early - self._early_of_unit[unit]) / max(self._jobs - usage.jobs, 1)
        return max(rate, per_job * usage.jobs / exposure_of(usage)[NAMED])

    def expected(self, unit: str, usage: Usage) -> float:
        """How many failures the other units have in as much work as this one did."""
        return (self._total - self._of_unit[unit]) * usage.seconds / max(self._seconds - usage.seconds, DAY)


def exposure_of(usage: Usage) -> Exposure:
    """At least a day is counted, because a node that ends every job at once has run for hardly any time."""
    seconds = max(usage.seconds, DAY)
    return seconds, seconds, max(usage.jobs, 1)


def is_early(failure: StoredFailure) -> bool:
    return failure.onset - failure.started < _EARLY_SECONDS


def find_outliers(failures: Sequence[UnitFailure], exposure: Mapping[str, Exposure], tested: int) -> Iterator[Outlier]:
    """Yields the strongest outlier first. Its failures are then expected, and count little against its neighbours."""
    threshold = math.log(max(_MIN_BAYES_FACTOR, tested))
    failures = list(failures)
    indexes = _candidate_units(failures, exposure, threshold - _MARGIN)

    def score(unit: str) -> float:
        counted = _without_repeats([failures[index] for index in indexes[unit]], exposure[unit])
        kinds = np.array([each.kind for each in counted], np.int64)
        expected = np.array([each.rate * exposure[unit][each.kind] for each in counted])
        return float(_log_bayes_factors(kinds, expected, 1)[0])

    scores = {unit: score(unit) for unit in sorted(indexes)}
    while scores:
        leader = max(scores, key=scores.__getitem__)
        best_score = scores.pop(leader)
        if best_score < threshold:
            return
        own, work = {index: failures[index] for index in indexes[leader]}, exposure[leader]
        weights = {index: 1 / (each.rate * work[each.kind] + 1) for index, each in own.items()}
        counts = Counter(each.kind for each in own.values())
        for index, each in own.items():
            failures[index] = each._replace(rate=each.rate + counts[each.kind] / work[each.kind])
        # A neighbour ties with the leader if it scored nearly as well, and mostly on the same failures.
        tied = [leader]
        for unit in [unit for unit in scores if not own.keys().isdisjoint(indexes[unit])]:
            old_score, scores[unit] = scores[unit], score(unit)
            shares_most = 2 * sum(weights.get(index, 0) for index in indexes[unit]) >= sum(weights.values())
            if shares_most and old_score > best_score - _MARGIN and scores[unit] < threshold:
                tied.append(unit)
        yield Outlier(tuple(tied), _without_repeats(own.values(), work), list(own.values()))


def _candidate_units(
    failures: Sequence[UnitFailure], exposure: Mapping[str, Exposure], threshold: float
) -> dict[str, list[int]]:
    """The units that reach the threshold when repeats count too, each with the indexes of its failures."""
    if not failures or not exposure:
        return {}
    names = list(exposure)
    numbers = defaultdict(lambda: -1, {name: number for number, name in enumerate(names)})
    # These arrays have one element for each pair of a failure and a known unit.
    units = np.fromiter(map(numbers.__getitem__, chain.from_iterable(each.units for each in failures)), np.int64)
    indexes = np.repeat(np.arange(len(failures)), [len(each.units) for each in failures])
    units, indexes = units[units >= 0], indexes[units >= 0]
    kinds = np.array([each.kind for each in failures])[indexes]
    expected = np.array([each.rate for each in failures])[indexes] * np.array(list(exposure.values()))[units, kinds]
    passed = np.flatnonzero(_log_bayes_factors(3 * units + kinds, expected, len(names)) >= threshold)
    return {names[number]: indexes[units == number].tolist() for number in passed}


def _log_bayes_factors(cells: NDArray[np.int64], expected: Floats, units: int) -> Floats:
    """The score of each unit. `cells` holds 3 * unit + kind for each failure.

    For a fault that adds n failures, each failure multiplies the factor by 1 + n/expected, and the factor is divided
    by e^n once. This is the ratio of two Poisson likelihoods.
    """
    added = _FAULT_SIZES[:, None, None] * _KIND_SHARES
    sizes, size_index = np.unique(added, return_inverse=True)
    sums = np.stack([np.bincount(cells, np.log1p(size / expected), 3 * units).reshape(units, 3) for size in sizes])
    logs = sums[size_index.reshape(added.shape), :, np.arange(3)].sum(axis=2) - _FAULT_SIZES[:, None, None]
    mean: Floats = np.logaddexp.reduce(logs.reshape(-1, units)) - math.log(len(_FAULT_SIZES) * len(_KIND_SHARES))
    return mean


def _without_repeats(failures: Iterable[UnitFailure], exposure: Exposure) -> list[UnitFailure]:
    """Drops the repeats of one fault, and then limits what each confounder contributes."""
    separate = []
    last_time = -math.inf
    last_time_of_user: dict[str, int] = {}
    for each in sorted(failures, key=lambda each: (each.time, each.attempt)):
        is_new_fault = each.time - last_time >= _SAME_FAULT_SECONDS
        if is_new_fault and each.time - last_time_of_user.get(each.user, -math.inf) >= _RESUBMIT_SECONDS:
            separate.append(each)
            last_time = last_time_of_user[each.user] = each.time
    return _limit_confounders(separate, exposure)


def _limit_confounders(failures: Iterable[UnitFailure], exposure: Exposure) -> list[UnitFailure]:
    """Drops failures until no single confounder can make the unit an outlier."""
    families: defaultdict[str, list[str]] = defaultdict(list)
    weights: defaultdict[str, float] = defaultdict(float)
    kept = []
    for failure in sorted(failures, key=lambda each: each.rate * exposure[each.kind]):
        weight = 1 / max(failure.rate * exposure[failure.kind], 1e-9)
        too_heavy = [name for name in failure.confounders if weights[name] + weight > _MAX_CONFOUNDER_WEIGHT]
        if any(len(families[name]) >= _MAX_CONFOUNDER_JOBS or failure.family in families[name] for name in too_heavy):
            continue
        kept.append(failure)
        for name in failure.confounders:
            families[name].append(failure.family)
            weights[name] += weight
    heavy = {name for name, weight in weights.items() if weight > _MAX_CONFOUNDER_WEIGHT and len(families[name]) > 1}
    if strongest := next((each for each in kept if not heavy.isdisjoint(each.confounders)), None):
        kept.remove(strongest)
    return kept
