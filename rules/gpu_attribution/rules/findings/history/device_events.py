"""Lists what GPUs, links and ports reported, for the history that later jobs are held against."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_attribution.engine import Diagnosis, Event, Gpu, Timeline
from gpu_attribution.engine.correlate.ruleset import review
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.model.sections import DeviceEvent, DeviceEventKind
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import printable, shorten
from gpu_attribution.rules.correlation.scope import attempt

MOST_OF_A_KIND = 32
PROGRAM_XIDS = ("xid-13", "xid-31")

# Every killed process leaves these.
_CLEAN_UP = ("xid-43", "xid-45")
_OTHER_RUNS = (attempt.far_from_the_jobs_log.name, attempt.left_by_an_earlier_attempt.name)
# A watchdog may keep a job for this long after its GPU's fault.
_SHORTLY_BEFORE_THE_END = 1800
_PROCESS = re.compile(r"(?:pid|name)=[^,]*")
_STATUS_WORD = re.compile(r"\b(?:0x[0-9a-fA-F_]+|[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+|(?:GPC|TPC|SM) \d+|Fatal|Nonfatal)\b")
_PEER_GID = re.compile(r"remoteGids? ?([0-9a-f]*:[0-9a-f:.]+)")


class Place(NamedTuple):
    kind: DeviceEventKind
    name: str
    node: str
    part: str | None
    link: int | None
    peer: str | None


@review
def device_events(job: Timeline, diagnosis: Diagnosis) -> Diagnosis:
    """Lists what the job's GPUs, links and ports reported while it ran, whether or not that ended it."""
    taken: Counter[str] = Counter()
    kept = []
    for found, _ in reported(job):
        taken[found.kind] += 1
        if taken[found.kind] <= MOST_OF_A_KIND:
            kept.append(found)
    return replace(diagnosis, device_events=tuple(kept)) if kept else diagnosis


def reported(job: Timeline, only: Sequence[str] = ()) -> list[tuple[DeviceEvent, list[Event]]]:
    """In order of time, each with the events that it stands for."""
    kinds = {
        event: kind
        for event in job.of_kind(_may_be_a_devices)
        if (not only or _name(event) in only) and (kind := _kind(job, event)) and _happened_here(job, event)
    }
    groups: defaultdict[Place, list[Event]] = defaultdict(list)
    for event in job.in_order(kinds):
        groups[_place(job, event, kinds[event])].append(event)
    reporters: defaultdict[object, set[tuple[str, str | None]]] = defaultdict(set)
    for place in groups:
        reporters[place[:2]].add((place.node, None if place.kind in ("port", "rdma") else place.part))
    labels: defaultdict[tuple[str | None, str | None], list[Event]] = defaultdict(list)
    for event in (*job.facts, *job.events) if groups else ():
        if event.device and ("gpu_uuid" in event.fields or "gpu_serial" in event.fields):
            labels[event.node, event.device].append(event)
    return [
        (_describe(job, place, events, len(reporters[place[:2]]), labels[place.node, events[0].device]), events)
        for place, events in groups.items()
    ]


def _name(event: Event) -> str:
    """An Xid has one name, whether a log or a gauge shows it."""
    return f"xid-{event.fields['code']}" if event.name.startswith("xid-") and "code" in event.fields else event.name


def _may_be_a_devices(event: Event) -> bool:
    on_network = event.cause in ("network.transport", "network.link")
    return on_network or "gpu" in event.tags or event.name.startswith("gpu-power-brak")


def _kind(job: Timeline, event: Event) -> DeviceEventKind | None:
    cause, name = event.cause or "", _name(event)
    if name.startswith("gpu-power-brak"):
        return "power"
    if cause == "network.transport":
        return "rdma" if event.fields.get("peer") else None
    if cause == "network.link":
        return "port"
    if "gpu" not in event.tags or not (event.device or "gpu_uuid" in event.fields) or name in _CLEAN_UP:
        return None
    if name in PROGRAM_XIDS:
        return "program"
    if not (name.startswith("xid-") or job.is_node_fault(event) or event.signature.finding):
        return None
    if not (event.signature.pattern or event.from_metrics) or "from-history" in event.tags:  # a rule's conclusion
        return None
    ruling = job.status(event).decided_by
    if ruling and ruling.follows and (job.is_node_fault(ruling.follows) or "xid" in ruling.follows.tags):
        return "notice"
    if event.fields.get("origin") == "physical":
        return "nvlink"
    if not job.is_node_fault(event) or event.signature.weight != "firm":
        return "notice"
    return "nvlink" if cause.startswith("nvlink.") else "gpu"


def _happened_here(job: Timeline, event: Event) -> bool:
    """A node's undated line would be found again by every later job there."""
    status = job.status(event)
    if status.node is None or (job.workload.nodes and not job.hosts.allocated(status.node)):
        return False
    if status.decided_by and status.decided_by.rule in _OTHER_RUNS:
        return False
    dated = event.last.estimate is not None or event.source.log_class == "job"
    return dated and (in_window(event.first, job.scope) or in_window(event.last, job.scope))


def _place(job: Timeline, event: Event, kind: DeviceEventKind) -> Place:
    fields, link = event.fields, event.number("link")
    part = fields.get("port") if kind in ("port", "rdma") else event.device or fields.get("gpu_uuid")
    peer = fields.get("peer") if kind == "rdma" else None
    return Place(
        kind,
        _name(event),
        job.status(event).node or "",
        None if kind == "power" else part,
        link if link is not None and 0 <= link < 1000 else None,
        peer and (job.hosts.allocated(peer) or peer),
    )


def _describe(job: Timeline, place: Place, events: list[Event], spread: int, labels: list[Event]) -> DeviceEvent:
    lead = next((event for event in events if not event.from_metrics), events[0])
    moment = _moment(job, lead)
    on_network = place.kind in ("port", "rdma")
    units = {event.fields["unit"] for event in events if "unit" in event.fields}
    gid = _PEER_GID.search(lead.first.text) if place.kind == "rdma" else None
    return DeviceEvent(
        kind=place.kind,
        name=place.name,
        summary=_short(lead.summary, 200) or "",
        time=to_datetime(moment),
        count=sum(event.count for event in events if event.from_metrics == lead.from_metrics),
        node=place.node,
        gpu=None if on_network or place.part is None else _gpu(lead, [*labels, lead], moment),
        link=place.link,
        unit=_short(units.pop()) if len(units) == 1 else None,
        detail=_short(" ".join(_STATUS_WORD.findall(_PROCESS.sub("", lead.fields.get("detail", "")))), 200),
        port=_short(place.part) if on_network else None,
        peer=_short(place.peer),
        peer_gid=_short(gid[1]) if gid else None,
        spread=spread,
        own=any(_is_own(job, event) for event in events),
    )


def _moment(job: Timeline, event: Event) -> float | None:
    at = job.onset(event)
    moment = (at if in_window(at, job.scope) else event.last).estimate
    return job.workload.end.timestamp() if moment is None and job.workload.end else moment


def _gpu(event: Event, labels: list[Event], moment: float | None) -> Gpu:
    """A long log may also name the GPUs that were in the slot before and after."""
    latest = (moment or float("inf")) + 60
    earlier = [each for each in labels if each is event or (each.first.earliest or 0) <= latest]
    named = sorted(earlier, key=lambda each: (each is event, each.last.estimate or 0))
    known = {name: value for each in named for name, value in each.fields.items()}
    # The driver names a GPU once each time that it is loaded, and repeats fold into the first.
    uuids = [found for each in named for at in each.occurrences for found in _uuids(each, at.text, at.earliest, latest)]
    uuid = uuids[-1] if uuids else known.get("gpu_uuid")
    serial = known.get("gpu_serial") if len(set(uuids)) < 2 else None
    return Gpu(pci_address=event.device, uuid=_short(uuid), serial=_short(serial))


def _uuids(event: Event, line: str, moment: float | None, latest: float) -> list[str]:
    if event.from_metrics:
        return [event.fields["gpu_uuid"]] if "gpu_uuid" in event.fields else []
    return re.findall(r"GPU-[0-9a-f-]+", line)[:1] if (moment or 0) <= latest else []


def _is_own(job: Timeline, event: Event) -> bool:
    if job.status(event).standing == "unrelated" or job.is_doubted(event):
        return False
    end, moment = job.workload.end, event.last.estimate
    return job.has_job_log or bool(end and moment and end.timestamp() - moment <= _SHORTLY_BEFORE_THE_END)


def _short(text: str | None, limit: int = 100) -> str | None:
    return shorten(printable(text), limit) if text else None
