"""Finds weak NVLinks: those whose error or recovery counts are rising, and are far above those of the fleet."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.fleet.suspects.model import LINK_ADVICE, Detection, LinkReading, Suspect
from gpu_attribution.blueprint.fleet.suspects.records import GpuSlots, RepairTimes
from gpu_attribution.blueprint.store.history import links, reading, repairs
from gpu_attribution.blueprint.store.history.links import LOOK_BACK_SECONDS, READING_SECONDS, LinkCount, NvLink
from gpu_attribution.engine import Gpu
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.findings.history import poisson_tail

_MIN_READINGS = 4
_RECENT_READINGS = 8
_MAX_LINKS = 200
# The smallest counts that matter, since a link simply resends what was damaged. The largest reading is left out of
# the count, because any reset causes one burst.
_MIN_COUNTS = {"recoveries": 4, "errors": 100}
_MIN_NONZERO_READINGS = 3
# A count is rising if it has grown by this factor, and chance is this unlikely to explain that.
_MIN_RISE_FACTOR = 3
_MAX_CHANCE = 1e-5
# A noisy link's count is this many times the fleet's 99th percentile.
_MIN_FLEET_FACTOR = 10
# If this many nodes of a rack have weak links, the rack's switch trays are the likelier cause.
_MIN_NODES_FOR_RACK = 3


class _Trend(NamedTuple):
    # `errors` or `recoveries`.
    counter: str
    recent: float
    # The earlier readings' count, scaled to as long a time.
    before: float
    fleet_level: float
    is_rising: bool


def load_weak_links(
    connection: Connection, until: int, cluster: str | None, racks: Mapping[str, str]
) -> list[Detection] | None:
    """The weak links in the stored readings. None if there are too few readings to tell."""
    since = until - LOOK_BACK_SECONDS
    gpus_read = {time: gpus for time, gpus in links.readings(connection, since, until).items() if gpus}
    times = list(gpus_read)
    if len(times) < _MIN_READINGS:
        return None
    recent_since = recent_readings(times)[0]
    noisy = find_noisy_links(links.counts(connection, recent_since, until), max(gpus_read.values()))
    wanted = sorted(link for link in noisy if cluster in (None, link.cluster))[:_MAX_LINKS]
    if not wanted:
        return []
    counts = links.counts(connection, since, until, wanted)
    slots = GpuSlots(reading.gpu_placements(connection, since, until, {link.node for link in wanted}))
    repair_times = RepairTimes(repairs.list_repairs(connection, since, until))
    found = []
    for each in find_weak_links(noisy, counts, times, racks, slots, repair_times):
        its_cluster, node = each.suspect.cluster or "", each.suspect.nodes[0]
        attempts = reading.latest_attempts_on(connection, its_cluster, node, recent_since, until)
        found.append(each._replace(attempts=attempts))
    return found


def recent_readings(times: Sequence[int]) -> Sequence[int]:
    """The times of the readings that are compared with the earlier ones."""
    return times[-min(_RECENT_READINGS, len(times) - len(times) // 3) :]


def find_noisy_links(recent: Sequence[LinkCount], gpus: int) -> dict[NvLink, dict[str, float]]:
    """The links that are far above the fleet, each with the fleet's level for every counter in which it is."""
    found: defaultdict[NvLink, dict[str, float]] = defaultdict(dict)
    for counter, min_count in _MIN_COUNTS.items():
        values: defaultdict[NvLink, list[float]] = defaultdict(list)
        for count in recent:
            if value := getattr(count, counter):
                values[count.link].append(value)
        steady = {link: sum(of_link) - max(of_link) for link, of_link in values.items()}
        ranked = sorted(steady.values(), reverse=True)
        # At least two are skipped, because both ends of a bad link count its errors.
        percentile_index = max(2, gpus // 100)
        fleet_level = ranked[percentile_index] if percentile_index < len(ranked) else 0
        for link, amount in steady.items():
            if amount >= max(min_count, _MIN_FLEET_FACTOR * fleet_level) and len(values[link]) >= _MIN_NONZERO_READINGS:
                found[link][counter] = fleet_level
    return found


def find_weak_links(
    noisy: Mapping[NvLink, Mapping[str, float]],
    counts: Sequence[LinkCount],
    times: Sequence[int],
    racks: Mapping[str, str],
    slots: GpuSlots,
    repair_times: RepairTimes,
) -> Iterator[Detection]:
    """`counts` holds the noisy links' counts in all the readings at `times`."""
    by_link: defaultdict[NvLink, dict[int, LinkCount]] = defaultdict(dict)
    for count in counts:
        link = count.link
        if count.time >= repair_times.last(link.cluster, link.node, link.address, link.uuid):
            by_link[link][count.time] = count
    found = []
    for link, by_time in sorted(by_link.items()):
        trends = list(filter(None, (_trend(by_time, times, counter, level) for counter, level in noisy[link].items())))
        if trends and not slots.has_left(link.cluster, link.node, link.address, link.uuid or None, max(by_time)):
            found.append(_detection(link, by_time, times, max(trends, key=lambda trend: trend.is_rising)))
    nodes_in_rack = Counter(racks.get(node) for node in {each.suspect.nodes[0] for each in found})
    for each in found:
        rack = racks.get(each.suspect.nodes[0])
        if rack and nodes_in_rack[rack] >= _MIN_NODES_FOR_RACK:
            reason = f"{each.suspect.reason}; so do links of {nodes_in_rack[rack] - 1} more nodes of rack {rack}"
            suspect = replace(each.suspect, reason=reason, advice="Check the rack's switch trays first.")
            yield Detection(suspect, [], decided=False)
        else:
            yield each


def _trend(by_time: Mapping[int, LinkCount], times: Sequence[int], counter: str, fleet_level: float) -> _Trend | None:
    """None if the counter's recent values are too small to matter."""
    values = [getattr(by_time[time], counter) if time in by_time else 0 for time in times]
    split = len(recent_readings(times))
    before, recent = values[:-split], values[-split:]
    steady = sum(recent) - max(recent)
    if steady < _MIN_COUNTS[counter] or sum(map(bool, recent)) < _MIN_NONZERO_READINGS:
        return None
    if len(before) > _MIN_NONZERO_READINGS and 2 * max(before) > sum(before) >= _MIN_COUNTS[counter]:
        before.remove(max(before))  # one earlier burst would hide the rise
    expected = sum(before) / len(before) * split
    has_grown = steady * split / (split - 1) >= _MIN_RISE_FACTOR * expected
    # A handful of recoveries can treble by chance.
    is_beyond_chance = poisson_tail(round(sum(recent)), expected + split / len(before)) <= _MAX_CHANCE
    return _Trend(counter, sum(recent), expected, fleet_level, has_grown and is_beyond_chance)


def _detection(link: NvLink, by_time: Mapping[int, LinkCount], times: Sequence[int], trend: _Trend) -> Detection:
    span = duration(len(recent_readings(times)) * READING_SECONDS)
    if trend.is_rising:
        comparison, advice = f"up from {trend.before:,.0f} in as long before", LINK_ADVICE
    else:
        comparison, advice = "far above the fleet, and not rising", "Test the link when the node is next idle."
    number = int(link.link) if link.link.isdecimal() and len(link.link) < 4 else None
    counts = [by_time.get(time, LinkCount(time, link, 0, 0)) for time in times]
    suspect = Suspect(
        kind="nvlink",
        cluster=link.cluster or None,
        name=f"{link.node} GPU {link.address or link.uuid}" + ("" if number is None else f" link {number}"),
        nodes=(link.node,),
        reason=f"{trend.recent:,.0f} NVLink {trend.counter} in the last {span}, {comparison}",
        advice=advice,
        gpu=Gpu(pci_address=link.address if ":" in link.address else None, uuid=link.uuid or None),
        link=number,
        count=round(trend.recent),
        expected=round(max(trend.before, trend.fleet_level) if trend.is_rising else trend.fleet_level, 3),
        first_time=as_datetime(min(by_time)),
        last_time=as_datetime(max(by_time) + READING_SECONDS),
        counter=trend.counter,
        readings=tuple(
            LinkReading(time=as_datetime(each.time), errors=each.errors, recoveries=each.recoveries) for each in counts
        ),
    )
    return Detection(suspect, [], decided=trend.is_rising)
