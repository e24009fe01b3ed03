"""Rates of rare events, with exact (Garwood) confidence intervals."""

from dataclasses import dataclass
from functools import lru_cache

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. None means unbounded: with no event, a time between events has only a `low`."""

    value: float | None
    low: float
    high: float | None


def rate(count: int, exposure: float) -> Estimate | None:
    """Estimates the events per unit of exposure."""
    if exposure <= 0:
        return None
    low, high = _poisson_bounds(count)
    return Estimate(rounded(count / exposure), rounded(low / exposure), rounded(high / exposure))


def time_between(count: int, exposure: float) -> Estimate | None:
    if exposure <= 0:
        return None
    low, high = _poisson_bounds(count)
    if not count:
        return Estimate(None, rounded(exposure / high), None)
    return Estimate(rounded(exposure / count), rounded(exposure / high), rounded(exposure / low))


def rates_differ(count: int, exposure: float, other_count: int, other_exposure: float) -> bool:
    """Whether two rates differ by more than chance. For equal rates, the split of their events is binomial."""
    from scipy.special import bdtr

    total, share = count + other_count, exposure / (exposure + other_exposure)
    return bool(total and min(bdtr(count, total, share), bdtr(other_count, total, 1 - share)) < (1 - CONFIDENCE) / 2)


def rounded(number: float) -> float:
    return float(f"{number:.6g}")


def share(part: float, whole: float) -> float | None:
    return rounded(part / whole) if whole > 0 else None


@lru_cache(maxsize=4096)
def _poisson_bounds(count: int) -> tuple[float, float]:
    from scipy.special import gammaincinv

    tail = (1 - CONFIDENCE) / 2
    return float(gammaincinv(count, tail)) if count else 0.0, float(gammaincinv(count + 1, 1 - tail))
