"""Tests whether a count of errors is more than chance. Diagnoses and the list of suspects both use this."""

import math

# The accepted chance of blaming any healthy GPU of a cluster, in one period of history.
_MAX_FALSE_ALARM_CHANCE = 0.01


def poisson_tail(count: int, expected: float) -> float:
    """The chance of `count` events or more, or 1 if that is no more than expected.

    SciPy is not used, because importing it takes longer than a diagnosis.
    """
    if count <= expected:
        return 1.0
    if expected <= 0:
        return 0.0
    total = term = 1.0
    for later in range(count + 1, count + 1000):
        term = term * expected / later
        total += term
        if term < 1e-9:
            break
    return total * math.exp(count * math.log(expected) - expected - math.lgamma(count + 1))


def too_many_users(users: int, elsewhere: int, expected: float) -> bool:
    """Whether more users raised an Xid on one GPU than chance explains.

    Programs raise Xid 13 and 31 all over a large fleet, so every month two users do so on some healthy GPU. Any of the
    `elsewhere + 1` cases in the cluster could have been the first on its GPU, so the chance is multiplied by that.
    """
    return users >= 2 and (elsewhere + 1) * poisson_tail(users - 1, expected) <= _MAX_FALSE_ALARM_CHANCE
