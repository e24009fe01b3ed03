"""The bursts phase: one node's Xids that come close together are one incident."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, downstream, noted, rule, upheld
from gpu_attribution.engine.text.clock import DAY
from gpu_attribution.engine.text.wording import plural
from gpu_attribution.rules.correlation.common import time_or_uptime
from gpu_attribution.rules.correlation.ranking import burst_leader

# A burst ends after this many seconds without an Xid.
BURST_SILENCE = 180

_MIN_BURSTS_TO_BLAME_A_UNIT = 3
# The findings of the Xids with which the driver follows up on a fault.
_FOLLOW_UP_FINDINGS = ("gpu.row_remap_pending", "gpu.reset_pending")


@rule(Phase.BURSTS, name="HandleXidBurstEvents")
def xid_bursts(job: Timeline) -> Iterator[Ruling]:
    """One node's Xids are one incident until there are three minutes of silence.

    The first hardware fault leads the burst, or else the program's fault, and the other Xids follow from it.
    """
    xids = [event for event in job.ever_tagged("xid") if not job.is_dismissed(event)]
    for burst in _split_into_bursts(job, xids):
        leader = burst_leader(job, [event for event in burst if job.is_candidate(event)])
        if leader is None:
            continue
        resets = [event for event in burst if "needs-reset" in event.tags]
        lines = plural(sum(event.count for event in burst), "line")
        reason = f"it leads a burst of {lines} on its node" if len(burst) > 1 else "it is the only Xid of its burst"
        yield upheld(leader, reason, drain=True if resets and job.is_node_fault(leader) else None)
        if "needs-reset" in leader.tags:
            yield from _explain_errors_by_reset(job, leader)
        if resets and leader is not resets[0] and not job.is_node_fault(leader):
            yield noted(resets[0], resets[0].summary, finding="gpu.reset_pending")
        for event in burst:
            is_harmless = event.signature.role == "context" and event.signature.finding not in _FOLLOW_UP_FINDINGS
            if event is not leader and not is_harmless:
                yield downstream(event, f"same burst as {leader.fields.get('label', leader.name)}", of=leader)


def _explain_errors_by_reset(job: Timeline, reset: Event) -> Iterator[Ruling]:
    for event in job.candidates:
        if event.from_job and event.node in (None, reset.node) and "gpu" in event.tags and job.weight(event) != "firm":
            yield downstream(event, "the GPU there needs a reset", of=reset)


def _split_into_bursts(job: Timeline, events: Iterable[Event]) -> Iterator[list[Event]]:
    by_node: defaultdict[object, list[Event]] = defaultdict(list)
    for event in job.in_order(events):
        # Uptimes cannot be compared across logs, so undated lines form bursts within their own log.
        is_dated = event.node and job.onset(event).time is not None
        by_node[event.node if is_dated else (event.source.log, event.node)].append(event)
    for xids in by_node.values():
        burst: list[Event] = []
        end = 0.0
        for event in xids:
            start = time_or_uptime(job.onset(event))
            if end and start - end > BURST_SILENCE:
                yield burst
                burst = []
            burst.append(event)
            # The event's repeats keep the burst going, until the first silence between them.
            last_repeat = start
            for time in map(time_or_uptime, event.occurrences):
                if 0 < last_repeat < time <= last_repeat + BURST_SILENCE:
                    last_repeat = time
            end = max(end, last_repeat)
        yield burst


@rule(Phase.BURSTS)
def one_unit_keeps_faulting(job: Timeline) -> Iterator[Ruling]:
    """Xid 13 and 31 are the program's, unless separate bursts within a day keep hitting one GPU (31) or one TPC (13).

    That is a finding. Three or more bursts that never leave a single TPC are the cause.
    """
    by_gpu: defaultdict[tuple[str | None, str | None, str], list[Event]] = defaultdict(list)
    for event in job.in_order(job.of_kind(lambda event: event.name in ("xid-13", "xid-31"))):
        if event.name == "xid-31" or "unit" in event.fields:
            by_gpu[event.node, event.device, event.name].append(event)
    for events in by_gpu.values():
        related = [event for event in events if job.status(event).standing != "unrelated"]
        if not related or len({event.fields.get("unit") for event in events}) > 1:
            continue
        latest = related[-1]
        times = (time_or_uptime(at) for event in events for at in event.occurrences)
        last_day = sorted(time for time in times if time and 0 <= time_or_uptime(latest.last) - time <= DAY)
        bursts = 1 + sum(later - earlier > BURST_SILENCE for earlier, later in pairwise(last_day))
        unit = latest.fields.get("unit")
        place = f"{unit} of GPU {latest.device}" if unit else f"GPU {latest.device}"
        summary = f"{latest.fields['label']} hit {place} in {bursts} bursts"
        if unit and bursts >= _MIN_BURSTS_TO_BLAME_A_UNIT:
            yield derived(
                latest,
                "a program's faults spread over the GPU; these never leave one TPC",
                name="one-tpc-faults",
                cause="gpu.fault",
                summary=summary,
                weight="vague",
                node=latest.node,
            )
        elif bursts > 1:
            sentence = f"{summary}: have it tested if they were different programs"
            yield noted(latest, sentence, finding="gpu.recurring_xid")
