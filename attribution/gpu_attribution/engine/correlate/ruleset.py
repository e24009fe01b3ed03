"""Reviews run once the verdict stands. They add to a diagnosis, and never change its cause or whom it blames."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import wraps
from typing import TYPE_CHECKING

from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding

if TYPE_CHECKING:
    from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.correlate.rulings import Ruling

ReviewFunction = Callable[[Timeline, Diagnosis], Diagnosis]


@dataclass(frozen=True)
class Review:
    name: str
    function: ReviewFunction

    @property
    def description(self) -> str:
        return " ".join((self.function.__doc__ or "").split())


def review(function: ReviewFunction) -> Review:
    """Make a function a review. Its docstring is its entry in the catalog."""
    return Review(function.__name__, function)


def check(function: Callable[[Timeline, Diagnosis], Iterable[Finding]]) -> Review:
    """A review that only adds findings."""

    @wraps(function)
    def with_findings(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
        found = tuple(function(job, diagnosis))
        if not found:
            return diagnosis
        fired = (*diagnosis.rules_fired, function.__name__)
        return replace(diagnosis, findings=(*diagnosis.findings, *found), rules_fired=fired)

    return review(with_findings)


class Phase(IntEnum):
    """Rules run phase by phase. The candidates that stand after the last phase are the root cause."""

    SCOPE = 1
    RECOVERY = 2
    TEARDOWN = 3
    BURSTS = 4
    DOWNSTREAM = 5
    DEPTH = 6
    ORDER = 7


RuleFunction = Callable[["Timeline"], Iterable[Ruling]]


@dataclass(frozen=True)
class Rule:
    name: str
    phase: Phase
    function: RuleFunction

    @property
    def description(self) -> str:
        return " ".join((self.function.__doc__ or "").split())


def rule(phase: Phase, *, name: str | None = None) -> Callable[[RuleFunction], Rule]:
    """Make a function a rule. Its docstring is the rule's entry in the catalog."""
    return lambda function: Rule(name or function.__name__, phase, function)
