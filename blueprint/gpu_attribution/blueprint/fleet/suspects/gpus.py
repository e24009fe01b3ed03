"""GPUs and their links, from the raw errors that they reported."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from gpu_attribution.blueprint.fleet.suspects import wording
from gpu_attribution.blueprint.fleet.suspects.model import Detection, Suspect, SuspectKind
from gpu_attribution.blueprint.fleet.suspects.outliers import NAMED, Outlier, UnitFailure, find_outliers
from gpu_attribution.blueprint.fleet.suspects.program_faults import ProgramFaults, share_of, total_of
from gpu_attribution.blueprint.fleet.suspects.rates import PeerRates, exposure_of
from gpu_attribution.blueprint.fleet.suspects.records import ClusterRecords
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent, Usage
from gpu_attribution.engine import Gpu
from gpu_attribution.engine.text.wording import listed
from gpu_attribution.rules.findings.history.earlier_errors import xid_label
from gpu_attribution.rules.findings.history.significance import too_many_users

LINK_ADVICE = "Drain the node, reseat the tray or its cables, and test the link."

# The fewest for its rate and the most for the number of tests, which both err on the GPU's side.
_FEWEST_GPUS_OF_A_NODE, _MOST_GPUS_OF_A_NODE = 4, 8
# Memory errors and a lost bus. A program can bring about a timeout, or an error of the firmware.
_HARDWARE_ALONE = frozenset(
    {*(f"xid-{code}" for code in (48, 64, 79, 94, 95, 140, 171, 172))}
    | {"gpu-off-the-bus", "gpu-double-bit-errors", "gpu-row-remap-failed"}
)
_GPU_ADVICE = "Drain the node and test the GPU; `attribution fleet gpu` exports its history for the vendor."


def suspect_gpus_in(records: ClusterRecords) -> Iterator[Detection]:
    listed_already = set()
    for found in (*_by_errors(records, "gpu"), *_by_errors(records, "nvlink"), *_by_users(records)):
        if (key := (found.suspect.kind, found.suspect.name)) not in listed_already:
            listed_already.add(key)
            yield found


def _by_errors(records: ClusterRecords, kind: SuspectKind) -> Iterator[Detection]:
    """What several GPUs of a job report together is the doing of something that they share."""
    events: defaultdict[str, list[StoredDeviceEvent]] = defaultdict(list)
    for event in (each for each in records.events if each.kind == kind and each.spread == 1):
        if not records.repairs.voids(event, key := records.slots.key(event)):
            events[key].append(event)
    uses = {key: records.nodes.get(own[-1].node, Usage()) for key, own in events.items()}
    mentions = (((key,), False) for key, own in events.items() for _ in {each.attempt_id for each in own})
    rates = PeerRates(mentions, records.nodes, _FEWEST_GPUS_OF_A_NODE)
    signs = [_sign(each, key, rates.rate(key, uses[key], early=False)) for key, own in events.items() for each in own]
    exposure = {key: exposure_of(use) for key, use in uses.items()}
    for found in find_outliers(signs, exposure, _MOST_GPUS_OF_A_NODE * len(records.nodes)):
        key = found.units[0]
        expected = rates.expected(key, uses[key])
        names = listed([xid_label(name) for name, _ in Counter(each.name for each in events[key]).most_common()])
        reason = f"{wording.against_peers(found, 'error', expected)} ({names})"
        yield from _found(records, kind, key, events[key], reason, wording.figures(found, expected))


def _by_users(records: ClusterRecords) -> Iterator[Detection]:
    faults, total = ProgramFaults(records.events, records.slots), total_of(records.nodes)
    for key in [key for key, own in faults.of_gpu.items() if len(own) > 1]:
        groups: defaultdict[tuple[str, str | None], list[StoredDeviceEvent]] = defaultdict(list)
        for event in (each for each in faults.telling(key) if not records.repairs.voids(each, key)):
            groups[event.name, event.unit].append(event)
        for (name, unit), own in groups.items():
            share = share_of(records.nodes.get(own[-1].node, Usage()), total)
            usual = faults.background(name, key, own[-1].address, share)
            signs = [_sign(each, key, 0) for each in own]
            found = Outlier((key,), list({sign.user: sign for sign in signs}.values()), signs)
            if too_many_users(len(found.counted), usual.elsewhere, usual.expected):
                place = f" on {unit}" if unit else ""
                reason = (
                    f"{xid_label(name)}{place} for {len(found.counted)} users, who do not keep raising it elsewhere"
                )
                yield from _found(records, "gpu", key, own, reason, wording.figures(found, usual.expected))


def _sign(event: StoredDeviceEvent, key: str, rate: float) -> UnitFailure:
    sources = () if event.kind == "nvlink" or event.name in _HARDWARE_ALONE else (event.user_name,)
    return UnitFailure(
        event.attempt_id, event.time, event.user_name, str(event.attempt_id), (key,), NAMED, rate, sources
    )


def _found(
    records: ClusterRecords,
    kind: SuspectKind,
    key: str,
    events: Sequence[StoredDeviceEvent],
    reason: str,
    figures: dict[str, Any],
) -> Iterator[Detection]:
    """Nothing if the GPU has been taken out."""
    if not (place := records.slots.place_of(key, events[-1])):
        return
    (node, address), links = place, {each.link for each in events}
    link = links.pop() if len(links) == 1 else None
    serial = next((each.serial for each in reversed(events) if each.serial), None)
    suspect = Suspect(
        kind=kind,
        cluster=records.cluster or None,
        name=f"{node} GPU {address or key}" + ("" if link is None else f" link {link}"),
        nodes=(node,),
        reason=reason,
        advice=LINK_ADVICE if kind == "nvlink" else _GPU_ADVICE,
        gpu=Gpu(pci_address=address, uuid=None if " " in key else key, serial=serial),
        link=link,
        **figures,
    )
    yield Detection(suspect, [each.attempt_id for each in events])
