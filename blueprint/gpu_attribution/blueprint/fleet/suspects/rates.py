"""How often a failure that names a unit befalls a healthy one."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.fleet.suspects.outliers import Exposure
from gpu_attribution.blueprint.store.history.reading import Usage

# Until a fleet has a record of its own, it is taken to be as the published ones are: a fault in 200 node-days.
_PRIOR_SECONDS = 200 * DAY


def exposure_of(use: Usage) -> Exposure:
    """A node that ends every job at once has hardly any hours."""
    seconds = max(use.seconds, DAY)
    return seconds, seconds, max(use.jobs, 1)


class PeerRates:
    """Each unit is compared with all the others, so that its own failures do not excuse it."""

    def __init__(
        self, mentions: Iterable[tuple[Sequence[str], bool]], uses: Mapping[str, Usage], parts: int = 1
    ) -> None:
        """Each mention is the units that a failure names, and whether it came in the job's first minutes.

        `parts` is how many units there are for each one in `uses`.
        """
        self._all: Counter[str] = Counter()
        self._early: Counter[str] = Counter()
        self._total = self._total_early = 0
        for units, early in mentions:
            # What names a unit's neighbour along with it is no evidence about the others either.
            for unit in units:
                self._all[unit] += len(units)
                self._early[unit] += len(units) * early
            self._total += len(units)
            self._total_early += len(units) * early
        self._seconds = parts * sum(use.seconds for use in uses.values())
        self._jobs = parts * sum(use.jobs for use in uses.values())
        self._prior = parts * _PRIOR_SECONDS

    def rate(self, unit: str, use: Usage, early: bool) -> float:
        """For each second of `exposure_of(use)`. What strikes as jobs start goes by their number."""
        others, seconds = self._total - self._all[unit], max(self._seconds - use.seconds, DAY)
        rate = max(others / seconds, (others + 1) / (seconds + self._prior))
        at_start = (self._total_early - self._early[unit]) / max(self._jobs - use.jobs, 1) if early else 0
        return max(rate, at_start * use.jobs / exposure_of(use)[0])

    def expected(self, unit: str, use: Usage) -> float:
        return (self._total - self._all[unit]) * use.seconds / max(self._seconds - use.seconds, DAY)
