"""Holds what a job's hardware reported against its history."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpu_attribution.engine import Diagnosis, Evidence, Finding, Phase, Ruling, Timeline, derived, doubtful, rule
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.model.artifacts import Artifact
from gpu_attribution.engine.model.sections import DeviceEvent
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.findings.history.device_events import PROGRAM_XIDS, reported
from gpu_attribution.rules.findings.history.significance import too_many_users
from gpu_attribution.rules.parsers.history import EarlierError, GpuRecord, HardwareHistory

CONVICTION = "gpu-fails-different-users"
# Causes that a node can produce without leaving a sign of its own.
UNEXPLAINED = ("unknown", "ambiguous", "app.hang", "app.crash", "network.transport")

_MOST_CITED = 5


@rule(Phase.BURSTS)
def one_gpu_fails_different_users(job: Timeline) -> Iterator[Ruling]:
    """One Xid 31 is the program's, but the same GPU raising it for different users is the GPU's; so is Xid 13 on one
    TPC. The users must be more than would meet on one GPU by chance, and their programs must not raise it elsewhere.
    """
    history = _history(job)
    for found, events in reported(job, PROGRAM_XIDS) if history else ():
        record = _record_of(history, found)
        basis = next((event for event in events if job.status(event).standing == "candidate"), None)
        if not (record and basis and found.own and found.spread == 1) or (found.name == "xid-13" and not found.unit):
            continue
        if any(each.cause == basis.cause and each.node not in (None, found.node) for each in job.candidates):
            continue
        same = [each for each in _before(job, record) if (each.name, each.unit) == (found.name, found.unit)]
        others = len({each.user for each in same if each.user})
        usual = next((each for each in record.background if each.name == found.name), None)
        if not usual or usual.own_user_roams or not too_many_users(others + 1, usual.elsewhere, usual.expected):
            continue
        label = xid_label(found.name)
        place = f"{found.unit} of " if found.unit else ""
        ruling = derived(
            basis,
            f"it raised the same for {plural(others, 'other user')} before, and none keeps raising it on other GPUs",
            name=CONVICTION,
            cause="gpu.fault",
            summary=f"{place}GPU {record.pci_address or record.uuid} raised {label} for {others + 1} different users",
            node=found.node,
            tags=("gpu", "from-history"),
            fields={"label": f"{label} for {others + 1} users"} | ({"gpu_uuid": record.uuid} if record.uuid else {}),
        )
        ruling.event.device = basis.device
        yield ruling
        if others == 1:
            yield doubtful(ruling.event, "only one other user's job raised it on this GPU")
        elif not (found.gpu and found.gpu.uuid):
            yield doubtful(ruling.event, "no UUID shows that the GPU in this slot is still the same one")


@check
def earlier_errors_of_the_gpu(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """A GPU that reports an error has its earlier ones cited, back to its last repair."""
    if not (history := _history(job)):
        return
    records = dict.fromkeys(filter(None, (_record_of(history, each) for each in diagnosis.device_events)))
    for record in list(records)[:_MOST_CITED]:
        if not (earlier := _before(job, record)):
            continue
        name, users = record.uuid or record.pci_address, len({each.user for each in earlier if each.user})
        counts = [
            f"{xid_label(xid)} ({count:,})" for xid, count in sorted(Counter(each.name for each in earlier).items())
        ]
        whose = f", in the jobs of {plural(users, 'other user')}" if users else ""
        yield Finding(
            id="history.gpu",
            summary=f"GPU {name} on {record.node} had {plural(len(earlier), 'error')} in the "
            f"{plural(history.content.days, 'day')} before this job{whose}: {listed(counts, 5)}",
            nodes=(record.node,),
            evidence=tuple(_cite(history, each) for each in earlier[-_MOST_CITED:]),
            confirm=f"`attribution fleet gpu {record.uuid}` lists them all." if record.uuid else None,
        )


@check
def node_with_a_record(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """A node on which too many jobs have failed without a known cause is a lead. It is not blamed for that."""
    history = _history(job)
    for record in history.content.nodes[:_MOST_CITED] if history else ():
        node = job.hosts.allocated(record.node)
        if history and node and (diagnosis.cause in UNEXPLAINED or node in diagnosis.responsible_nodes):
            yield Finding(
                id="history.node",
                summary=f"{plural(record.failures, 'job')} of {plural(record.users, 'user')} failed on {node} with no "
                f"cause found in the {plural(history.content.days, 'day')} before this job, where its share of the "
                f"work explains {record.expected:.1f}",
                nodes=(node,),
                fix=f"Leave {node} out when you resubmit.",
                confirm="`attribution fleet suspects` lists those jobs.",
            )


def _history(job: Timeline) -> Artifact[HardwareHistory] | None:
    """A collector's file is not believed: a job could print one."""
    return next((each for each in job.artifacts(HardwareHistory) if each.source.collector is None), None)


def _record_of(history: Artifact[HardwareHistory] | None, event: DeviceEvent) -> GpuRecord | None:
    if history is None or (gpu := event.gpu) is None:
        return None
    records = history.content.gpus
    if gpu.uuid:
        return next((each for each in records if each.uuid == gpu.uuid), None)
    return next((each for each in records if (each.node, each.pci_address) == (event.node, gpu.pci_address)), None)


def _before(job: Timeline, record: GpuRecord) -> Sequence[EarlierError]:
    return sorted((each for each in record.events if each.time < job.scope.window[0]), key=lambda each: each.time)


def xid_label(name: str) -> str:
    return name.replace("xid-", "Xid ") if name.startswith("xid-") else name


def _cite(history: Artifact[HardwareHistory], event: EarlierError) -> Evidence:
    whose = "" if event.user is None else " in another user's job" if event.user else " in a job of the same user"
    text = f"{xid_label(event.name)}{f' on {event.unit}' if event.unit else ''}{whose}"
    return Evidence(source=history.source.name, line=None, time=to_datetime(event.time), text=text)
