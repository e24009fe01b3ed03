"""Reviews run once the verdict stands. They add to a diagnosis, and never change its cause or whom it blames."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import wraps

from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding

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
