"""The lines of a job's own output that training is accounted from, and where they stand among its steps."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpu_attribution.engine import Event, Timeline
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.extract.folding import PAUSE_SECONDS
from gpu_attribution.engine.model.events import Occurrence
from gpu_attribution.rules.findings.steps import Step


class Line(NamedTuple):
    event: Event
    at: Occurrence

    def number(self, name: str) -> float | None:
        """From this very line: an event keeps only the fields of its first."""
        match = re.search(self.event.signature.pattern.encode(), self.at.raw)
        text = match.groupdict().get(name) if match else None
        return float(text) if text and len(text) < 16 else None

    def steps_before(self, steps: Sequence[Step]) -> int | None:
        """How many of the steps were logged before it; None if neither a log's order nor a clock tells."""
        source = self.event.source
        if steps and steps[0].source.log == source.log:
            return sum((step.source.part, step.at.line) < (source.part, self.at.line) for step in steps)
        if (time := self.at.estimate) is None or not all(step.at.estimate for step in steps):
            return None
        return sum((step.at.estimate or 0) <= time for step in steps)


def tagged(job: Timeline, *tags: str) -> list[Event]:
    """Whatever the rules made of them."""
    wanted = set(tags)
    facts = (fact for fact in job.facts if not wanted.isdisjoint(fact.tags))
    return job.in_order(event for event in (*facts, *job.ever_tagged(*tags)) if event.from_job)


def lines_of(job: Timeline, event: Event) -> list[Line]:
    """The first, the last, and those after a pause. Which others an event keeps depends on how its log was read."""
    kept = [event.first]
    for at in event.resumed:
        if at.time and at.time - (kept[-1].time or 0) > PAUSE_SECONDS:
            kept.append(at)
    return [Line(event, at) for at in dict.fromkeys((*kept, event.last)) if in_window(at, job.scope)]
