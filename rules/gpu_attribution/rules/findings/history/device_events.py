"""Lists the errors that a job's GPUs, links and ports reported. The store keeps them as the history of later jobs."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from gpu_attribution.engine import Diagnosis, Event, Gpu, Timeline
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.sections import DeviceEvent, DeviceEventKind
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import printable, shorten
from gpu_attribution.rules.correlation.scope import attempt
from gpu_attribution.rules.findings.nodes import is_outside_allocation
from gpu_attribution.rules.parsers.decoders.tables import is_xid, xid_names

_MAX_EVENTS_PER_KIND = 32
_NETWORK_KINDS = ("port", "rdma")
_POWER_BRAKE_PREFIX = "gpu-power-brak"
_RULES_FOR_OTHER_RUNS = (attempt.far_from_the_jobs_log.name, attempt.left_by_an_earlier_attempt.name)
# A watchdog may keep a job alive for this long after its GPU's fault.
_MAX_SECONDS_BEFORE_END = 1800
_PROCESS_FIELD = re.compile(r"(?:pid|name)=[^,]*")
_STATUS_WORD = re.compile(r"\b(?:0x[0-9a-fA-F_]+|[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+|(?:GPC|TPC|SM) \d+|Fatal|Nonfatal)\b")
_PEER_GID = re.compile(r"remoteGids? ?([0-9a-f]*:[0-9a-f:.]+)")


class _Key(NamedTuple):
    """Events with an equal key become one device event."""

    kind: DeviceEventKind
    name: str
    node: str
    # A GPU's PCI address or UUID, or a network port.
    device: str | None
    link: int | None
    peer: str | None


@review
def device_events(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Lists what the job's GPUs, links and ports reported while it ran, whether or not that ended it."""
    counts: Counter[str] = Counter()
    kept = []
    for found, _ in collect_device_events(job):
        counts[found.kind] += 1
        if counts[found.kind] <= _MAX_EVENTS_PER_KIND:
            kept.append(found)
    return replace(diagnosis, device_events=tuple(kept)) if kept else diagnosis


def collect_device_events(job: Timeline, names: Collection[str] = ()) -> list[tuple[DeviceEvent, list[Event]]]:
    """Returns the device events in order of time, each with the events behind it. `names` limits them to those."""
    kinds = {}
    for event in job.of_kind(_may_be_from_a_device):
        if names and _name(event) not in names:
            continue
        kind = _classify(job, event)
        if kind and _happened_in_job(job, event):
            kinds[event] = kind
    if not kinds:
        return []
    groups = group_by(job.in_order(kinds), lambda event: _make_key(job, event, kinds[event]))
    # The GPUs that reported each error; for a network error, the nodes.
    reporters: defaultdict[tuple[str, str], set[tuple[str, str | None]]] = defaultdict(set)
    for key in groups:
        reporters[key.kind, key.name].add((key.node, None if key.kind in _NETWORK_KINDS else key.device))
    # The events that give the UUID or serial number of the GPU at each node and PCI address.
    identities: defaultdict[tuple[str | None, str | None], list[Event]] = defaultdict(list)
    for event in (*job.facts, *job.events):
        if event.device and ("gpu_uuid" in event.fields or "gpu_serial" in event.fields):
            identities[event.node, event.device].append(event)
    found = []
    for key, events in groups.items():
        spread = len(reporters[key.kind, key.name])
        found.append((_describe(job, key, events, spread, identities[key.node, events[0].device]), events))
    return found


def _name(event: Event) -> str:
    """An Xid has the same name whether a log or a metric shows it."""
    return f"xid-{event.fields['code']}" if is_xid(event.name) and "code" in event.fields else event.name


def _may_be_from_a_device(event: Event) -> bool:
    on_network = event.cause in ("network.transport", "network.link")
    return on_network or "gpu" in event.tags or event.name.startswith(_POWER_BRAKE_PREFIX)


def _classify(job: Timeline, event: Event) -> DeviceEventKind | None:
    """Returns None for an event that says nothing about a device's health."""
    name = _name(event)
    if name.startswith(_POWER_BRAKE_PREFIX):
        return "power"
    if event.cause == "network.transport":
        return "rdma" if event.fields.get("peer") else None
    if event.cause == "network.link":
        return "port"
    if "gpu" not in event.tags or not (event.device or "gpu_uuid" in event.fields) or name in xid_names("ignored"):
        return None
    if name in xid_names("by_user", "by_user_and_unit"):
        return "program"
    if not (is_xid(name) or job.is_node_fault(event) or event.signature.finding):
        return None
    if not (event.signature.pattern or event.from_metrics) or "from-history" in event.tags:  # a rule derived it
        return None
    ruling = job.status(event).decided_by
    if ruling and ruling.follows and (job.is_node_fault(ruling.follows) or "xid" in ruling.follows.tags):
        return "notice"
    if event.fields.get("origin") == "physical":
        return "nvlink"
    if not job.is_node_fault(event) or event.signature.weight != "firm":
        return "notice"
    return "nvlink" if job.component_of(event) == "nvlink" else "gpu"


def _happened_in_job(job: Timeline, event: Event) -> bool:
    """An undated line of a node's log does not count, because every later job on that node would record it again."""
    status = job.status(event)
    if status.node is None or is_outside_allocation(job, status.node):
        return False
    if status.decided_by and status.decided_by.rule in _RULES_FOR_OTHER_RUNS:
        return False
    dated = event.last.estimate is not None or event.source.log_class == "job"
    return dated and (in_window(event.first, job.scope) or in_window(event.last, job.scope))


def _make_key(job: Timeline, event: Event, kind: DeviceEventKind) -> _Key:
    fields, link = event.fields, event.number("link")
    device = fields.get("port") if kind in _NETWORK_KINDS else event.device or fields.get("gpu_uuid")
    peer = fields.get("peer") if kind == "rdma" else None
    return _Key(
        kind=kind,
        name=_name(event),
        node=job.status(event).node or "",
        device=None if kind == "power" else device,
        link=link if link is not None and 0 <= link < 1000 else None,
        peer=peer and (job.hosts.allocated(peer) or peer),
    )


def _describe(job: Timeline, key: _Key, events: list[Event], spread: int, identities: list[Event]) -> DeviceEvent:
    """A log line is preferred to a metric, and the two are not counted together."""
    main = next((event for event in events if not event.from_metrics), events[0])
    time = _time_of(job, main)
    on_network = key.kind in _NETWORK_KINDS
    units = {event.fields["unit"] for event in events if "unit" in event.fields}
    status_words = _STATUS_WORD.findall(_PROCESS_FIELD.sub("", main.fields.get("detail", "")))
    gid = _PEER_GID.search(main.first.text) if key.kind == "rdma" else None
    return DeviceEvent(
        kind=key.kind,
        name=key.name,
        summary=_clean(main.summary, 200) or "",
        time=to_datetime(time),
        count=sum(event.count for event in events if event.from_metrics == main.from_metrics),
        node=key.node,
        gpu=None if on_network or key.device is None else _identify_gpu(main, identities, time),
        link=key.link,
        unit=_clean(units.pop()) if len(units) == 1 else None,
        detail=_clean(" ".join(status_words), 200),
        port=_clean(key.device) if on_network else None,
        peer=_clean(key.peer),
        peer_gid=_clean(gid[1]) if gid else None,
        spread=spread,
        own=any(_belongs_to_job(job, event) for event in events),
    )


def _time_of(job: Timeline, event: Event) -> float | None:
    at = job.onset(event)
    time = (at if in_window(at, job.scope) else event.last).estimate
    return job.workload.end.timestamp() if time is None and job.workload.end else time


def _identify_gpu(error: Event, identities: list[Event], time: float | None) -> Gpu:
    """Finds the GPU that was in the slot at that time. A long log may also name the ones before and after it."""
    latest = (time or float("inf")) + 60
    events = [each for each in (*identities, error) if each is error or (each.first.earliest or 0) <= latest]
    events.sort(key=lambda each: (each is error, each.last.estimate or 0))
    fields = {name: value for each in events for name, value in each.fields.items()}
    # The driver names a GPU each time that it is loaded. An event's fields are from its first line, so read them all.
    uuids = []
    for event in events:
        if not event.from_metrics:
            lines = [at.text for at in event.occurrences if (at.earliest or 0) <= latest]
            uuids += [match[0] for line in lines if (match := re.search(r"GPU-[0-9a-f-]+", line))]
        elif "gpu_uuid" in event.fields:
            uuids.append(event.fields["gpu_uuid"])
    uuid = uuids[-1] if uuids else fields.get("gpu_uuid")
    serial = fields.get("gpu_serial") if len(set(uuids)) < 2 else None
    return Gpu(pci_address=error.device, uuid=_clean(uuid), serial=_clean(serial))


def _belongs_to_job(job: Timeline, event: Event) -> bool:
    if job.status(event).standing == "unrelated" or job.is_doubted(event):
        return False
    end, time = job.workload.end, event.last.estimate
    return job.has_job_log or bool(end and time and end.timestamp() - time <= _MAX_SECONDS_BEFORE_END)


def _clean(text: str | None, limit: int = 100) -> str | None:
    return shorten(printable(text), limit) if text else None
