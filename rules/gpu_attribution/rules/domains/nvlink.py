"""Rules for NVLink. One bad link makes every GPU of a rack report errors, so they look for where it broke."""

from collections import defaultdict
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, downstream, noted, rule, upheld
from gpu_attribution.engine.correlate.tolerances import REPORTING_DELAY
from gpu_attribution.rules.correlation.bursts import BURST_SILENCE

_NVLINK5_XIDS = frozenset(f"xid-{code}" for code in (*range(144, 151), 155))
# A GPU or a rank reports one of these causes when the fabric under it fails.
_FABRIC_SYMPTOMS = ("app.cuda_error", "app.crash", "app.hang", "network.transport", "unknown")


@rule(Phase.BURSTS)
def switch_tray(job: Timeline) -> Iterator[Ruling]:
    """When the same link fails across a rack's trays and no node has a fault of its own, the switch tray is the origin.

    Each link number of a GPU leads to one switch.
    """
    by_link: defaultdict[int, list[Event]] = defaultdict(list)
    for event in job.in_order(job.tagged("link-down")):
        link = event.number("link")
        if link is None or link < 0 or not event.node:
            continue
        if not by_link[link] or _are_simultaneous(job, by_link[link][0], event):
            by_link[link].append(event)
    shared = {link: events for link, events in by_link.items() if _failed_across_the_rack(job, events)}
    if not shared:
        return
    on_shared_links = {event for events in shared.values() for event in events}
    if any(job.is_firm_node_fault(event) for event in job.candidates if event not in on_shared_links):
        return
    link, events = max(shared.items(), key=lambda item: (len(item[1]), -item[0]))
    trays = len({event.node for event in events})
    tray = derived(
        events[0],
        "the trays' links meet at one switch, and no tray has a fault of its own",
        name="switch-tray",
        cause="nvlink.switch",
        summary=f"link {link} went down on {trays} trays at once",
        tags=("rack",),
        fields={"link": str(link), "switch": f"the switch tray behind link {link}"},
        blames_node=False,
    )
    yield tray
    for event in job.candidates:
        if "nvlink" in event.tags:
            yield downstream(event, f"link {link} failed across the rack", of=tray.event)


def _are_simultaneous(job: Timeline, one: Event, other: Event) -> bool:
    return max(job.gap(one, other) or 0, job.gap(other, one) or 0) <= BURST_SILENCE


def _failed_across_the_rack(job: Timeline, events: list[Event]) -> bool:
    """Whether one link failed on several trays. A tray that blames its own end is at fault, unless many trays do."""
    trays = {event.node for event in events}
    blaming_themselves = {event.node for event in events if job.weight(event) == "firm"}
    if not blaming_themselves:
        return len(trays) > 1
    is_majority = 2 * len(blaming_themselves) > len(job.workload.nodes or trays)
    return len(blaming_themselves) > 2 or (len(blaming_themselves) == 2 and is_majority)


@rule(Phase.BURSTS, name="Xid149AndNvlinkFiltering")
def nvlink_origin(job: Timeline) -> Iterator[Ruling]:
    """The error words of an NVLink Xid say at which end the fault is.

    One link that failed for a physical or local reason outranks any number of links that only saw their peer go down.
    """
    errors = job.in_order(event for event in job.candidates if "nvlink" in event.tags)
    origins = [event for event in errors if job.weight(event) == "firm"]
    for event in origins:
        origin = event.fields.get("origin")
        if origin and origin != "unstated":
            yield upheld(event, f"its error words give a {origin} reason, so the fault is at this end of the link")
    physical = [event for event in origins if event.fields.get("origin") == "physical"]
    for event in errors:
        if job.weight(event) != "firm":
            rivals = origins
        elif event.fields.get("origin") == "unstated":
            rivals = physical
        else:
            continue
        if fault := next((other for other in rivals if _are_simultaneous(job, other, event)), None):
            where = fault.node or "another GPU"
            yield downstream(event, f"it shows no fault of its own; the link failed at {where}", of=fault)


@rule(Phase.DEPTH, name="Gb200PriorityRootCause")
def fabric_outranks_symptoms(job: Timeline) -> Iterator[Ruling]:
    """On an NVLink rack, a fault in the shared fabric outranks the other nodes' symptoms that follow it."""
    faults = [event for event in job.candidates if _is_rack_fault(event) and job.weight(event) != "weak"]
    if not faults:
        return
    fault = min(job.in_order(faults), key=lambda event: job.weight(event) != "firm")
    reason = "it follows a fault in the rack's NVLink fabric" + (f" at {fault.node}" if fault.node else "")
    for event in job.related:
        if event is fault or (event.node == fault.node and fault.node) or "kill" in event.tags:
            continue
        ruling = job.status(event).decided_by
        if (ruling and ruling.follows) or (job.gap(event, fault) or 0) > REPORTING_DELAY:
            continue
        is_symptom = event.cause is None or event.cause in _FABRIC_SYMPTOMS
        is_weaker = job.weight(event) != "firm" and job.weight(fault) == "firm"
        if is_symptom or (is_weaker and job.component_of(event) == "nvlink"):
            yield downstream(event, reason, of=fault)


def _is_rack_fault(event: Event) -> bool:
    return event.name in _NVLINK5_XIDS or "rack" in event.tags or event.cause == "nvlink.imex"


@rule(Phase.ORDER)
def nvlink_error_of_a_domain(job: Timeline) -> Iterator[Ruling]:
    """CUDA reports one bad link on every GPU that uses it, so only kernel logs can name the node."""
    if errors := job.in_order(event for event in job.candidates if "nvlink-domain" in event.tags):
        sentence = (
            "Collect the kernel logs of every node in the NVLink domain, and the switches' logs. "
            "Every GPU that uses a bad link reports this error, so the reporter may be healthy."
        )
        yield noted(errors[0], sentence, finding="lead.nvlink_domain", collect=True)
