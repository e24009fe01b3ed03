"""Lists the errors that a job's GPUs, links and ports reported, and weighs them against those of earlier jobs.

The store keeps the list as the history of later jobs.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from gpu_attribution.engine import (
    Diagnosis,
    Event,
    Evidence,
    Finding,
    Gpu,
    Phase,
    Ruling,
    Timeline,
    derived,
    doubtful,
    rule,
)
from gpu_attribution.engine.correlate.ruleset import check, review
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.model.artifacts import Artifact
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.sections import DeviceEvent, DeviceEventKind
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import listed, plural, printable, shorten
from gpu_attribution.rules.correlation.scope import attempt
from gpu_attribution.rules.findings.nodes import is_outside_allocation
from gpu_attribution.rules.parsers.decoders.tables import is_xid, xid_names
from gpu_attribution.rules.parsers.history import EarlierError, GpuRecord, HardwareHistory

_MAX_EVENTS_PER_KIND = 32
_NETWORK_KINDS = ("port", "rdma")
_POWER_BRAKE_PREFIX = "gpu-power-brak"
_RULES_FOR_OTHER_RUNS = (attempt.far_from_the_jobs_log.name, attempt.left_by_an_earlier_attempt.name)
# A watchdog may keep a job alive for this long after its GPU's fault.
_MAX_SECONDS_BEFORE_END = 1800
_PROCESS_FIELD = re.compile(r"(?:pid|name)=[^,]*")
_STATUS_WORD = re.compile(r"\b(?:0x[0-9a-fA-F_]+|[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+|(?:GPC|TPC|SM) \d+|Fatal|Nonfatal)\b")
_PEER_GID = re.compile(r"remoteGids? ?([0-9a-f]*:[0-9a-f:.]+)")

_MAX_CITED = 5
# The accepted chance of blaming any healthy GPU of a cluster, in one period of history.
_MAX_FALSE_ALARM_CHANCE = 0.01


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
    for found, _ in _collect_device_events(job):
        counts[found.kind] += 1
        if counts[found.kind] <= _MAX_EVENTS_PER_KIND:
            kept.append(found)
    return replace(diagnosis, device_events=tuple(kept)) if kept else diagnosis


def _collect_device_events(job: Timeline, names: Collection[str] = ()) -> list[tuple[DeviceEvent, list[Event]]]:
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


@rule(Phase.BURSTS)
def one_gpu_fails_different_users(job: Timeline) -> Iterator[Ruling]:
    """One Xid 31 is the program's fault, but a GPU that raises it for different users is faulty. So is one that raises
    Xid 13 on the same TPC.

    There must be more users than chance explains, and their programs must not raise the Xid on other GPUs.
    """
    history = _find_history(job)
    if not history:
        return
    for error, events in _collect_device_events(job, xid_names("by_user", "by_user_and_unit")):
        record = _find_gpu_record(history.content, error)
        basis = next((event for event in events if job.status(event).standing == "candidate"), None)
        if not (record and basis and error.own and error.spread == 1):
            continue
        if error.name in xid_names("by_user_and_unit") and not error.unit:
            continue
        if any(each.cause == basis.cause and each.node not in (None, error.node) for each in job.candidates):
            continue
        same = [each for each in _errors_before(job, record) if (each.name, each.unit) == (error.name, error.unit)]
        other_users = len({each.user for each in same if each.user})
        users = other_users + 1
        usual = next((each for each in record.background if each.name == error.name), None)
        if not usual or usual.own_user_roams or not too_many_users(users, usual.elsewhere, usual.expected):
            continue
        label = xid_label(error.name)
        unit = f"{error.unit} of " if error.unit else ""
        ruling = derived(
            basis,
            f"this GPU raised the same error for {plural(other_users, 'other user')} before, and their programs do not "
            "keep raising it on other GPUs",
            name="gpu-fails-different-users",
            cause="gpu.fault",
            summary=f"{unit}GPU {record.pci_address or record.uuid} raised {label} for {users} different users",
            node=error.node,
            tags=("gpu", "from-history"),
            fields={"label": f"{label} for {users} users"} | ({"gpu_uuid": record.uuid} if record.uuid else {}),
        )
        ruling.event.device = basis.device
        yield ruling
        if other_users == 1:
            yield doubtful(ruling.event, "only one other user's job raised it on this GPU")
        elif not (error.gpu and error.gpu.uuid):
            yield doubtful(ruling.event, "no UUID shows that the GPU in this slot is still the same one")


@check
def earlier_errors_of_the_gpu(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """When a GPU reports an error, its earlier errors are listed too, back to its last repair."""
    history = _find_history(job)
    if not history:
        return
    records = dict.fromkeys(filter(None, (_find_gpu_record(history.content, each) for each in diagnosis.device_events)))
    for record in list(records)[:_MAX_CITED]:
        earlier = _errors_before(job, record)
        if not earlier:
            continue
        counts = Counter(each.name for each in earlier)
        errors = listed([f"{xid_label(name)} ({count:,})" for name, count in sorted(counts.items())], 5)
        users = len({each.user for each in earlier if each.user})
        in_jobs = f", in the jobs of {plural(users, 'other user')}" if users else ""
        yield Finding(
            id="history.gpu",
            summary=f"GPU {record.uuid or record.pci_address} on {record.node} had {plural(len(earlier), 'error')} in "
            f"the {plural(history.content.days, 'day')} before this job{in_jobs}: {errors}",
            nodes=(record.node,),
            evidence=tuple(_as_evidence(history.source, each) for each in earlier[-_MAX_CITED:]),
            confirm=f"`attribution fleet gpu {record.uuid}` lists them all." if record.uuid else None,
        )


@check
def node_with_a_record(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Points out a node on which too many jobs have failed without a known cause. The node is not blamed for that."""
    history = _find_history(job)
    if not history:
        return
    for record in history.content.nodes[:_MAX_CITED]:
        node = job.hosts.allocated(record.node)
        if node and (job.causes[diagnosis.cause].may_be_node_fault or node in diagnosis.responsible_nodes):
            yield Finding(
                id="history.node",
                summary=f"{plural(record.failures, 'job')} of {plural(record.users, 'user')} failed on {node} with no "
                f"cause found in the {plural(history.content.days, 'day')} before this job; about "
                f"{record.expected:.1f} would be expected from its share of the work",
                nodes=(node,),
                fix=f"Leave {node} out when you resubmit.",
                confirm="`attribution fleet suspects` lists those jobs.",
            )


def xid_label(name: str) -> str:
    """Turns `xid-79` into `Xid 79`, and leaves any other event's name as it is."""
    return name.replace("xid-", "Xid ") if is_xid(name) else name


def _find_history(job: Timeline) -> Artifact[HardwareHistory] | None:
    """A history that came through a collector is ignored, because the job itself could have printed it."""
    return next((each for each in job.artifacts(HardwareHistory) if each.source.collector is None), None)


def _find_gpu_record(history: HardwareHistory, event: DeviceEvent) -> GpuRecord | None:
    gpu = event.gpu
    if gpu is None:
        return None
    if gpu.uuid:
        return next((each for each in history.gpus if each.uuid == gpu.uuid), None)
    return next((each for each in history.gpus if (each.node, each.pci_address) == (event.node, gpu.pci_address)), None)


def _errors_before(job: Timeline, record: GpuRecord) -> list[EarlierError]:
    return sorted((each for each in record.events if each.time < job.scope.window[0]), key=lambda each: each.time)


def _as_evidence(source: Source, error: EarlierError) -> Evidence:
    text = xid_label(error.name)
    if error.unit:
        text += f" on {error.unit}"
    if error.user is not None:
        text += " in another user's job" if error.user else " in a job of the same user"
    return Evidence(source=source.name, line=None, time=to_datetime(error.time), text=text)


def poisson_tail(count: int, expected: float) -> float:
    """The chance of `count` events or more, or 1 if that is no more than expected.

    SciPy is not used, because importing it takes longer than a diagnosis.
    """
    if count <= expected:
        return 1.0
    if expected <= 0:
        return 0.0
    total = term = 1.0
    for later in range(count + 1, count + 1000):
        term = term * expected / later
        total += term
        if term < 1e-9:
            break
    return total * math.exp(count * math.log(expected) - expected - math.lgamma(count + 1))


def too_many_users(users: int, elsewhere: int, expected: float) -> bool:
    """Whether more users raised an Xid on one GPU than chance explains.

    Programs raise Xid 13 and 31 all over a large fleet, so every month two users do so on some healthy GPU. Any of the
    `elsewhere + 1` cases in the cluster could have been the first on its GPU, so the chance is multiplied by that.
    """
    return users >= 2 and (elsewhere + 1) * poisson_tail(users - 1, expected) <= _MAX_FALSE_ALARM_CHANCE
