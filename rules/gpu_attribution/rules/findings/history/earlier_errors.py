"""Compares the errors of a job's GPUs and nodes with their history, and tests counts against chance."""

import math
from collections import Counter
from collections.abc import Iterator

from gpu_attribution.engine import Diagnosis, Evidence, Finding, Phase, Ruling, Timeline, derived, doubtful, rule
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.model.artifacts import Artifact
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.sections import DeviceEvent
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.findings.history.device_events import collect_device_events
from gpu_attribution.rules.parsers.decoders.tables import is_xid, xid_names
from gpu_attribution.rules.parsers.history import EarlierError, GpuRecord, HardwareHistory

_MAX_CITED = 5
# The accepted chance of blaming any healthy GPU of a cluster, in one period of history.
_MAX_FALSE_ALARM_CHANCE = 0.01


@rule(Phase.BURSTS)
def one_gpu_fails_different_users(job: Timeline) -> Iterator[Ruling]:
    """One Xid 31 is the program's fault, but a GPU that raises it for different users is faulty. So is one that raises
    Xid 13 on the same TPC.

    There must be more users than chance explains, and their programs must not raise the Xid on other GPUs.
    """
    history = _find_history(job)
    if not history:
        return
    for error, events in collect_device_events(job, xid_names("by_user", "by_user_and_unit")):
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
        base_rate = next((each for each in record.background if each.name == error.name), None)
        if (
            not base_rate
            or base_rate.own_user_roams
            or not too_many_users(users, base_rate.elsewhere, base_rate.expected)
        ):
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
