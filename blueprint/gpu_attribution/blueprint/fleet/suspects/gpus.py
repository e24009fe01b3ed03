"""Finds suspect GPUs and NVLinks from the errors that they reported, whatever the verdicts were."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpu_attribution.blueprint.fleet.suspects import outliers
from gpu_attribution.blueprint.fleet.suspects.model import LINK_ADVICE, Detection, SuspectKind
from gpu_attribution.blueprint.fleet.suspects.outliers import NAMED, Outlier, PeerRates, UnitFailure
from gpu_attribution.blueprint.fleet.suspects.program_faults import MIN_GPUS_PER_NODE, ProgramFaults
from gpu_attribution.blueprint.fleet.suspects.records import ClusterRecords, uuid_in_key
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent, Usage
from gpu_attribution.engine import Gpu
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import listed
from gpu_attribution.rules.findings.history import too_many_users, xid_label
from gpu_attribution.rules.parsers.decoders.tables import xid_names

# A high estimate of the number of GPUs raises the threshold, which errs in the GPU's favour.
_MAX_GPUS_PER_NODE = 8
_GPU_ADVICE = "Drain the node and test the GPU; `attribution fleet gpu` exports its history for the vendor."

_Events = Sequence[StoredDeviceEvent]


def find_suspect_gpus(records: ClusterRecords) -> list[Detection]:
    found: dict[tuple[str, str], Detection] = {}
    for each in (*_by_error_rate(records, "gpu"), *_by_error_rate(records, "nvlink"), *_by_user_count(records)):
        found.setdefault((each.suspect.kind, each.suspect.name), each)
    return list(found.values())


def _by_error_rate(records: ClusterRecords, kind: SuspectKind) -> Iterator[Detection]:
    """The GPUs that report errors of this kind too often."""
    # An error that several GPUs of a job report together comes from something that they share.
    alone = [each for each in records.events if each.kind == kind and each.spread == 1]
    events = group_by(records.unrepaired(alone), records.slots.key)
    usage = {key: records.nodes.get(of_gpu[-1].node, Usage()) for key, of_gpu in events.items()}
    jobs = {(key, each.attempt_id) for key, of_gpu in events.items() for each in of_gpu}
    rates = PeerRates((((key,), False) for key, _ in jobs), records.nodes, MIN_GPUS_PER_NODE)
    hardware_only = _hardware_only_names(records.ruleset)
    failures = []
    for key, of_gpu in events.items():
        rate = rates.rate(key, usage[key], early=False)
        for event in of_gpu:
            may_be_program = kind != "nvlink" and event.name not in hardware_only
            failures.append(_as_failure(event, key, rate, may_be_program=may_be_program))

    exposure = {key: outliers.exposure_of(usage[key]) for key in usage}
    for outlier in outliers.find_outliers(failures, exposure, _MAX_GPUS_PER_NODE * len(records.nodes)):
        key = outlier.units[0]
        expected = rates.expected(key, usage[key])
        names = listed([xid_label(name) for name, _ in Counter(each.name for each in events[key]).most_common()])
        reason = f"{outlier.describe('error', expected)} ({names})"
        yield from _unless_replaced(records, kind, outlier, events[key], reason, expected)


def _by_user_count(records: ClusterRecords) -> Iterator[Detection]:
    """The GPUs on which too many different users met an Xid that is usually the program's fault."""
    faults = ProgramFaults(records.events, records.slots, records.nodes)
    for key in [key for key, events in faults.of_gpu.items() if len(events) > 1]:
        groups = group_by(records.unrepaired(faults.against_gpu(key)), lambda each: (each.name, each.unit))
        for (name, unit), events in groups.items():
            base_rate = faults.base_rate(name, key, events[-1].node, events[-1].address)
            failures = [_as_failure(event, key, 0, may_be_program=True) for event in events]
            one_per_user = list({each.user: each for each in failures}.values())
            if not too_many_users(len(one_per_user), base_rate.elsewhere, base_rate.expected):
                continue
            place = f" on {unit}" if unit else ""
            reason = f"{xid_label(name)}{place} for {len(one_per_user)} users, who do not keep raising it elsewhere"
            outlier = Outlier((key,), one_per_user, failures)
            yield from _unless_replaced(records, "gpu", outlier, events, reason, base_rate.expected)


def _hardware_only_names(ruleset: Ruleset) -> set[str]:
    """The names of the GPU errors that no program can cause."""
    names = set(xid_names("hardware_only"))
    for each in ruleset.signatures + ruleset.metrics:
        has_hardware_cause = each.cause is not None and ruleset.causes[each.cause].hardware_only
        if "hardware-only" in each.tags or (each.from_site and has_hardware_cause):
            names.add(each.id)
    return names


def _as_failure(event: StoredDeviceEvent, key: str, rate: float, *, may_be_program: bool) -> UnitFailure:
    confounders = (event.user_name,) if may_be_program else ()
    family = str(event.attempt_id)
    return UnitFailure(event.attempt_id, event.time, event.user_name, family, (key,), NAMED, rate, confounders)


def _unless_replaced(
    records: ClusterRecords, kind: SuspectKind, outlier: Outlier, events: _Events, reason: str, expected: float
) -> Iterator[Detection]:
    """Yields the outlier as a suspect, unless the GPU has been replaced."""
    key = outlier.units[0]
    if not (slot := records.slots.current_slot(key, events[-1])):
        return
    node, address = slot
    links = {each.link for each in events}
    link = links.pop() if len(links) == 1 else None
    serial = next((each.serial for each in reversed(events) if each.serial), None)
    yield outlier.detection(
        records.cluster,
        expected,
        kind=kind,
        name=f"{node} GPU {address or key}" + ("" if link is None else f" link {link}"),
        nodes=(node,),
        reason=reason,
        advice=LINK_ADVICE if kind == "nvlink" else _GPU_ADVICE,
        gpu=Gpu(pci_address=address, uuid=uuid_in_key(key), serial=serial),
        link=link,
    )
