"""Depth: a fault explains what it can physically produce, where and when it happened."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, downstream, rule

# The earliest few faults of a cause in one place explain whatever later ones would.
_MOST_TRIED = 32


@rule(Phase.DEPTH)
def explained_by_a_deeper_fault(job: Timeline) -> Iterator[Ruling]:
    """A memory fault explains that GPU's CUDA error, and a lost node its peers' retries.

    What each cause explains, and how far it reaches, is in causes.toml.
    """
    candidates = job.in_order(job.candidates)
    faults = _Faults(candidates)
    explained: dict[Event, Event] = {}
    for effect in candidates:
        for fault in faults.near(job, effect):
            if _may_explain(job, fault, effect) and not _stems_from(explained, fault, effect):
                explained[effect] = fault
                where = f" on {fault.node}" if fault.node else ""
                yield downstream(effect, f"explained by {job.causes[fault.cause or ''].title}{where}", of=fault)
                break


class _Faults:
    """Candidates by cause and place, so that thousands of ranks are not compared in pairs."""

    def __init__(self, candidates: list[Event]) -> None:
        self._causes = sorted({event.cause for event in candidates if event.cause})
        self._by_place: defaultdict[tuple[object, ...], list[Event]] = defaultdict(list)
        for event in candidates:
            for place in ((), ("node", event.node), ("rank", event.rank)):
                self._by_place[(event.cause, *place)].append(event)

    def near(self, job: Timeline, effect: Event) -> Iterator[Event]:
        for cause in self._causes:
            if not (reaches := job.reaches(cause, effect)):
                continue
            places = [(), ("node", effect.node), ("node", None), ("rank", effect.rank)]
            groups = (self._by_place.get((cause, *place), ()) for place in places[: 1 if reaches == ["job"] else None])
            yield from chain.from_iterable(islice(group, _MOST_TRIED) for group in groups)


def _may_explain(job: Timeline, fault: Event, effect: Event) -> bool:
    if job.weight(fault) == "weak":
        is_programs = job.causes[fault.cause or ""].sub_domain == "application"
        if is_programs or (job.weight(effect) == "firm" and effect.cause != "app.hang"):
            return False
        # A library that gives up says so in its own words; one that only stumbled at start-up raises nothing.
        if "start-up" in fault.tags and "exception" in effect.tags:
            return False
        # A system log's complaint is any process's, so it needs an error that shows the same trouble.
        if not fault.from_job and effect.from_job and job.reaches(fault.cause or "", effect) == ["process"]:
            return False
        if effect.cause == "app.hang" and job.is_node_fault(fault) and effect.node not in (None, fault.node):
            return False
    # A preemption's grace time begins with a plain cancellation of the steps.
    return job.explains(fault, effect) or ("step" in effect.tags and "kill" in fault.tags)


def _stems_from(explained: dict[Event, Event], fault: Event | None, effect: Event) -> bool:
    while fault is not None and fault is not effect:
        fault = explained.get(fault)
    return fault is effect
