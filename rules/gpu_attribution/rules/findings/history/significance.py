"""Whether a count is more than chance. A diagnosis and the list of suspects both decide by this."""

import math

# That any healthy GPU of a cluster is convicted, in one period of history.
_MOST_CHANCE = 0.01


def poisson_tail(count: int, expected: float) -> float:
    """The chance of so many or more; 1 where that is no surprise. SciPy takes longer to import than a diagnosis."""
    if count <= expected:
        return 1.0
    if expected <= 0:
        return 0.0
    total = term = 1.0
    for later in range(count + 1, count + 1000):
        total += (term := term * expected / later)
        if term < 1e-9:
            break
    return total * math.exp(count * math.log(expected) - expected - math.lgamma(count + 1))


def too_many_users(users: int, elsewhere: int, expected: float) -> bool:
    """Programs raise Xid 13 and 31 all over a large fleet, so two users meet on some healthy GPU every month.

    Any of the cluster's cases could have been the first on its GPU, and the others then fall there by chance.
    """
    return users >= 2 and (elsewhere + 1) * poisson_tail(users - 1, expected) <= _MOST_CHANCE
