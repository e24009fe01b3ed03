"""Bursts: one node's Xids close in time are one incident."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, downstream, noted, rule, upheld
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY
from gpu_attribution.engine.model.events import Occurrence
from gpu_attribution.engine.text.wording import plural

BURST_SILENCE = 180

_DAY = 86400
# A program's bad address can leave a context that never switches out.
_FOLLOWS_PROGRAM_FAULT = "xid-109"
_BURSTS_THAT_CONVICT = 3
_AFTERMATH = ("gpu.row_remap_pending", "gpu.reset_pending")


@rule(Phase.BURSTS, name="HandleXidBurstEvents")
def xid_bursts(job: Timeline) -> Iterator[Ruling]:
    """One node's Xids, until three minutes of silence, are one incident.

    Its first hardware fault leads it, else the program's fault, and the rest follow from that one.
    """
    live = [
        event
        for event in job.ever_tagged("xid")
        if job.status(event).standing != "unrelated" or not job.status(event).decided_by
    ]
    candidates = set(job.candidates)
    for burst in _bursts(job, live):
        leader = _leader(job, [event for event in burst if event in candidates])
        if leader is None:
            continue
        reset = [event for event in burst if "needs-reset" in event.tags]
        lines = plural(sum(event.count for event in burst), "line")
        reason = f"it leads a burst of {lines} on its node" if len(burst) > 1 else "it is the only Xid of its burst"
        yield upheld(leader, reason, drain=True if reset and job.is_node_fault(leader) else None)
        if "needs-reset" in leader.tags:
            yield from _errors_of_a_gpu_in_need_of_reset(job, leader)
        if reset and leader is not reset[0] and not job.is_node_fault(leader):
            yield noted(reset[0], reset[0].summary, finding="gpu.reset_pending")
        for event in burst:
            if event is not leader and (event.signature.role != "context" or event.signature.finding in _AFTERMATH):
                yield downstream(event, f"same burst as {leader.fields.get('label', leader.name)}", of=leader)


def _errors_of_a_gpu_in_need_of_reset(job: Timeline, reset: Event) -> Iterator[Ruling]:
    for event in job.candidates:
        on_its_node = event.node is None or event.node == reset.node
        if event.from_job and on_its_node and "gpu" in event.tags and job.weight(event) != "firm":
            yield downstream(event, "the GPU there needs a reset", of=reset)


def _moment(at: Occurrence) -> float | None:
    return at.time if at.time is not None else at.uptime


def _bursts(job: Timeline, events: Iterable[Event]) -> Iterator[list[Event]]:
    by_node: defaultdict[object, list[Event]] = defaultdict(list)
    for event in job.in_order(events):
        at = job.onset(event)
        # Only wall clocks compare across logs.
        by_node[event.node if event.node and at.time is not None else (event.source.log, event.node)].append(event)
    for members in by_node.values():
        burst: list[Event] = []
        until = None
        for event in members:
            begins = _moment(job.onset(event))
            if burst and begins is not None and until is not None and begins - until > BURST_SILENCE:
                yield burst
                burst = []
            burst.append(event)
            until = max(filter(None, (until, _end_of_run(job, event))), default=None)
        yield burst


def _end_of_run(job: Timeline, event: Event) -> float | None:
    """When the repeats that began at the event's onset fell silent."""
    until = _moment(job.onset(event))
    for moment in filter(None, map(_moment, event.occurrences)):
        if until is not None and until < moment <= until + BURST_SILENCE:
            until = moment
    return until


def _leader(job: Timeline, burst: list[Event]) -> Event | None:
    first_program = next(
        (event for event in burst if "per-process" in event.tags and not job.is_node_fault(event)), None
    )
    if first_program:
        burst = [event for event in burst if event.name != _FOLLOWS_PROGRAM_FAULT or job.precedes(event, first_program)]
    strong = [event for event in burst if job.weight(event) != "weak"]
    programs = [event for event in strong if not job.is_node_fault(event)]
    faults = [event for event in strong if job.is_node_fault(event)][:64]
    faults = [event for event in faults if not any(job.explains(other, event) for other in faults)] or faults
    if faults:
        at_once = (event for event in faults if (job.gap(faults[0], event) or 0) <= REPORTING_DELAY)
        return next((event for event in at_once if job.weight(event) == "firm"), faults[0])
    pool = programs or burst
    return min(
        pool,
        key=lambda event: (job.weight(event) != "firm", event.cause == "unknown", event.name == "xid-45"),
        default=None,
    )


@rule(Phase.BURSTS)
def one_unit_keeps_faulting(job: Timeline) -> Iterator[Ruling]:
    """Xid 13 and 31 are the program's, unless separate bursts within a day keep hitting one GPU (31) or one TPC (13).

    That is a finding; from three bursts confined to a single TPC, it is the cause.
    """
    by_gpu: defaultdict[tuple[str | None, str | None, str], list[Event]] = defaultdict(list)
    for event in job.in_order(job.of_kind(lambda event: event.name in ("xid-13", "xid-31"))):
        if event.name == "xid-31" or "unit" in event.fields:
            by_gpu[event.node, event.device, event.name].append(event)
    for events in by_gpu.values():
        current = [event for event in events if job.status(event).standing != "unrelated"]
        if not current or len({event.fields.get("unit") for event in events}) > 1:
            continue
        latest = current[-1]
        end = _moment(latest.last) or 0
        moments = sorted(
            m for event in events for at in event.occurrences if (m := _moment(at)) and 0 <= end - m <= _DAY
        )
        bursts = 1 + sum(later - earlier > BURST_SILENCE for earlier, later in pairwise(moments))
        unit = latest.fields.get("unit")
        sentence = f"{latest.fields['label']} hit {unit + ' of ' if unit else ''}GPU {latest.device} in {bursts} bursts"
        if unit and bursts >= _BURSTS_THAT_CONVICT:
            reason = "a program's faults spread over the GPU; these never leave one TPC"
            yield derived(
                latest,
                reason,
                name="one-tpc-faults",
                cause="gpu.fault",
                summary=sentence,
                weight="vague",
                node=latest.node,
            )
        elif bursts > 1:
            yield noted(
                latest, f"{sentence}: have it tested if they were different programs", finding="gpu.recurring_xid"
            )
