"""What the suspects of all kinds say alike."""

from collections.abc import Sequence
from typing import Any

from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.fleet.suspects.outliers import Outlier, UnitFailure
from gpu_attribution.engine.text.wording import plural


def figures(found: Outlier, expected: float) -> dict[str, Any]:
    """The fields of a Suspect that its signs give."""
    times = [sign.time for sign in found.signs]
    return {
        "count": len(found.counted),
        "expected": round(expected, 3),
        "users": users_in(found.counted),
        "first_time": as_datetime(min(times)),
        "last_time": as_datetime(max(times)),
    }


def users_in(signs: Sequence[UnitFailure]) -> int:
    return len({sign.user for sign in signs})


def against_peers(found: Outlier, noun: str, expected: float) -> str:
    usual = "almost none" if expected < 0.05 else f"{expected:.1f}"
    count, users = plural(len(found.counted), f"separate {noun}"), plural(users_in(found.counted), "user")
    return f"{count} in the jobs of {users}, where its peers have {usual} in as much work"


def attempts_of(found: Outlier) -> list[int]:
    return [sign.attempt for sign in found.signs]
