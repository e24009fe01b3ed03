"""Weak NVLinks: those whose error or recovery counts are rising, and stand far above the fleet's."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.fleet.suspects.gpus import LINK_ADVICE
from gpu_attribution.blueprint.fleet.suspects.identity import GpuSlots, RepairTimes
from gpu_attribution.blueprint.fleet.suspects.model import Detection, LinkReading, Suspect
from gpu_attribution.blueprint.store.history.links import READING_SECONDS, LinkCount, NvLink
from gpu_attribution.engine import Gpu
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.findings.history.significance import poisson_tail

FEWEST_READINGS = 4

_RECENT_READINGS = 8
# The fewest that matter, the largest reading aside: a link resends what was damaged, and any reset causes one burst.
_FEWEST = {"recoveries": 4, "errors": 100}
_FEWEST_READINGS_WITH_ANY = 3
_RISE, _MOST_CHANCE = 3, 1e-5
# How far above the link that 99% of the fleet's stay below.
_ABOVE_THE_FLEET = 10
_TOO_MANY_IN_A_RACK = 3


class Rise(NamedTuple):
    what: str
    recent: float
    before: float
    usual: float
    rising: bool


def recent_readings(times: Sequence[int]) -> Sequence[int]:
    """The readings that are held against the earlier ones."""
    return times[-min(_RECENT_READINGS, len(times) - len(times) // 3) :]


def find_noisy_links(recent: Sequence[LinkCount], gpus: int) -> dict[NvLink, dict[str, float]]:
    """The links that stand out, and for each count that does, what the fleet's noisier links have."""
    found: defaultdict[NvLink, dict[str, float]] = defaultdict(dict)
    for what, fewest in _FEWEST.items():
        values: defaultdict[NvLink, list[float]] = defaultdict(list)
        for count in recent:
            if value := getattr(count, what):
                values[count.link].append(value)
        steady = {link: sum(own) - max(own) for link, own in values.items()}
        # Both ends of a link count its errors.
        ranked, place = sorted(steady.values(), reverse=True), max(2, gpus // 100)
        usual = ranked[place] if place < len(ranked) else 0
        for link, amount in steady.items():
            if amount >= max(fewest, _ABOVE_THE_FLEET * usual) and len(values[link]) >= _FEWEST_READINGS_WITH_ANY:
                found[link][what] = usual
    return found


def find_weak_links(
    standing_out: Mapping[NvLink, Mapping[str, float]],
    counts: Sequence[LinkCount],
    times: Sequence[int],
    racks: Mapping[str, str],
    slots: GpuSlots,
    repairs: RepairTimes,
) -> Iterator[Detection]:
    """`counts` are those of the links that stand out, in all the readings at `times`."""
    by_link: defaultdict[NvLink, dict[int, LinkCount]] = defaultdict(dict)
    for count in counts:
        link = count.link
        if count.time >= repairs.last(link.cluster, link.node, link.address, link.uuid):
            by_link[link][count.time] = count
    found = []
    for link, own in sorted(by_link.items()):
        rises = [rise for what, usual in standing_out[link].items() if (rise := _rise(own, times, what, usual))]
        if rises and not slots.has_left(link.cluster, link.node, link.address, link.uuid or None, max(own)):
            found.append(_found(link, own, times, max(rises, key=lambda rise: rise.rising)))
    nodes = Counter(racks.get(node) for node in {each.suspect.nodes[0] for each in found})
    for each in found:
        rack = racks.get(each.suspect.nodes[0])
        if rack and nodes[rack] >= _TOO_MANY_IN_A_RACK:
            reason = f"{each.suspect.reason}; so do links of {nodes[rack] - 1} more nodes of rack {rack}"
            each = Detection(
                replace(each.suspect, reason=reason, advice="Check the rack's switch trays first."), [], False
            )
        yield each


def _rise(own: Mapping[int, LinkCount], times: Sequence[int], what: str, usual: float) -> Rise | None:
    values, split = [getattr(own[time], what) if time in own else 0 for time in times], len(recent_readings(times))
    before, recent = values[:-split], values[-split:]
    steady = sum(recent) - max(recent)
    if steady < _FEWEST[what] or sum(map(bool, recent)) < _FEWEST_READINGS_WITH_ANY:
        return None
    if len(before) > _FEWEST_READINGS_WITH_ANY and 2 * max(before) > sum(before) >= _FEWEST[what]:
        before.remove(max(before))  # an earlier burst would hide the rise
    earlier = sum(before) / len(before) * split
    # A handful of recoveries can treble by chance.
    beyond_chance = poisson_tail(round(sum(recent)), earlier + split / len(before)) <= _MOST_CHANCE
    return Rise(what, sum(recent), earlier, usual, beyond_chance and steady * split / (split - 1) >= _RISE * earlier)


def _found(link: NvLink, own: Mapping[int, LinkCount], times: Sequence[int], rise: Rise) -> Detection:
    span = duration(len(recent_readings(times)) * READING_SECONDS)
    trend = f"up from {rise.before:,.0f} in as long before" if rise.rising else "far above the fleet, and not rising"
    number = int(link.link) if link.link.isdecimal() and len(link.link) < 4 else None
    nothing = LinkCount(0, link, 0, 0)
    suspect = Suspect(
        kind="nvlink",
        cluster=link.cluster or None,
        name=f"{link.node} GPU {link.address or link.uuid}" + ("" if number is None else f" link {number}"),
        nodes=(link.node,),
        reason=f"{rise.recent:,.0f} NVLink {rise.what} in the last {span}, {trend}",
        advice=LINK_ADVICE if rise.rising else "Test the link when the node is next idle.",
        gpu=Gpu(pci_address=link.address if ":" in link.address else None, uuid=link.uuid or None),
        link=number,
        count=round(rise.recent),
        expected=round(max(rise.before, rise.usual) if rise.rising else rise.usual, 3),
        first_time=as_datetime(min(own)),
        last_time=as_datetime(max(own) + READING_SECONDS),
        counter=rise.what,
        readings=tuple(
            LinkReading(time=as_datetime(time), errors=each.errors, recoveries=each.recoveries)
            for time, each in ((time, own.get(time, nothing)) for time in times)
        ),
    )
    return Detection(suspect, [], rise.rising)
