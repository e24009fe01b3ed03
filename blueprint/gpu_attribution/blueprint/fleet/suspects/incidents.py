"""Jobs that failed together for one reason are one incident, which counts against none of their nodes."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.fleet.suspects.model import Incident, IncidentKind
from gpu_attribution.blueprint.fleet.suspects.records import ClusterRecords
from gpu_attribution.blueprint.store.history.reading import StoredFailure
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.wording import duration, plural, shorten
from gpu_attribution.rules.findings.history.earlier_errors import UNEXPLAINED
from gpu_attribution.rules.findings.history.significance import poisson_tail

# As long as a watchdog waits.
TOGETHER = 600

_POWER, _STORAGE, _NO_CAUSE = "power", "storage", "no cause"
_BRAKED_TOGETHER = 120
# That a cluster shows any false incident of one reason; and by how much its busy hours may exceed its mean.
_MOST_CHANCE, _BUSY_HOURS = 0.02, 2
_KINDS: dict[str, IncidentKind] = {_POWER: "power", _STORAGE: "file_system", "network": "network"}
_WHAT = {
    _POWER: "as the power supply braked their GPUs",
    _STORAGE: "on a file system",
    _NO_CAUSE: "with no cause found",
    "network": "on the network",
    "nvlink": "on NVLink",
    "host.down": "as their nodes went down",
}


class Hit(NamedTuple):
    time: int
    failure: StoredFailure
    # The nodes on which it showed, if any are singled out.
    nodes: Sequence[str]


def incidents_in(
    records: ClusterRecords, racks: Mapping[str, str], seconds: int
) -> Iterator[tuple[Incident, list[int]]]:
    """With the attempts of each. `seconds` is the length of the period."""
    power = list(_power_events(records))
    braked = {hit.failure.attempt_id for hits in power for hit in hits}
    by_reason: defaultdict[str, list[Hit]] = defaultdict(list)
    for each in (each for each in records.failures if each.attempt_id not in braked):
        by_reason[_reason(each.cause)].append(Hit(each.onset, each, each.origins.split(",") if each.origins else ()))
    if records.failures:
        seconds = max(min(seconds, records.failures[-1].onset - records.failures[0].onset), 86400)
    groups = [(_POWER, hits) for hits in power]
    for reason, hits in sorted(by_reason.items(), key=lambda item: (item[0] == _NO_CAUSE, item[0])):
        if reason == _NO_CAUSE:
            hits = _joined(groups, hits, racks)
        found = list(_bursts(hits, len(hits), len(hits) / seconds, 3))
        taken = {hit.failure.attempt_id for burst in found for hit in burst}
        in_rack: defaultdict[str, list[Hit]] = defaultdict(list)
        for hit in (hit for hit in hits if racks and reason != _STORAGE and hit.failure.attempt_id not in taken):
            if len(own := _racks_of(hit, racks)) == 1:
                in_rack[own.pop()].append(hit)
        located, count = sum(map(len, in_rack.values())), len(set(racks.values())) if in_rack else 1
        for own_hits in in_rack.values():
            found += _bursts(own_hits, located, max(located / count, len(own_hits) - 2) / seconds, 2)
        groups += [(reason, burst) for burst in found]
    for reason, hits in groups:
        yield _incident(records.cluster, reason, hits, racks), [hit.failure.attempt_id for hit in hits]


def _reason(cause: str) -> str:
    family = cause.partition(".")[0]
    return family if family in (_STORAGE, "network", "nvlink") else _NO_CAUSE if cause in UNEXPLAINED[:4] else cause


def _power_events(records: ClusterRecords) -> Iterator[list[Hit]]:
    """A brake on several nodes at one moment is no coincidence, whatever the jobs then died of."""
    failures = {each.attempt_id: each for each in records.failures}
    runs: list[list[Hit]] = []
    for event in (each for each in records.events if each.kind == "power" and each.attempt_id in failures):
        failure = failures[event.attempt_id]
        if event.time - _BRAKED_TOGETHER <= failure.onset <= event.time + 3 * TOGETHER:
            if not runs or event.time - runs[-1][-1].time > _BRAKED_TOGETHER:
                runs.append([])
            runs[-1].append(Hit(event.time, failure, [event.node]))
    for run in runs:
        if len({hit.failure.attempt_id for hit in run}) > 1 and len({hit.nodes[0] for hit in run}) > 1:
            yield run


def _bursts(hits: Sequence[Hit], tried: int, rate: float, fewest: int) -> Iterator[list[Hit]]:
    """The runs in which more jobs failed than chance would put together in any of `tried` moments."""
    needed = fewest
    while tried * poisson_tail(needed - 1, _BUSY_HOURS * rate * TOGETHER) > _MOST_CHANCE:
        needed += 1
    times, first, end = [hit.time for hit in hits], 0, 0
    for index, time in enumerate(times):
        if index + needed > len(times) or times[index + needed - 1] - time > TOGETHER:
            continue
        last = bisect_right(times, time + TOGETHER)
        if last > end and _are_apart(hits[index:last], needed):
            if index >= end:
                yield from filter(None, [list(hits[first:end])])
                first = index
            end = last
    yield from filter(None, [list(hits[first:end])])


def _are_apart(hits: Sequence[Hit], needed: int) -> bool:
    """Jobs on one node share that node's fault, and one user's jobs their program."""
    failures = [hit.failure for hit in hits]
    places = {each.blamed or each.nodes for each in failures}
    sources = {each.blamed or each.user_name or each.family for each in failures}
    return min(len(places), len(sources)) >= needed


def _racks_of(hit: Hit, racks: Mapping[str, str]) -> set[str]:
    return {racks.get(node, "") for node in hit.nodes or hit.failure.nodes.split(",")}


def _rack_of(hits: Sequence[Hit], racks: Mapping[str, str]) -> str | None:
    common = set.intersection(*(_racks_of(hit, racks) for hit in hits)) - {""} if racks else set()
    return common.pop() if len(common) == 1 else None


def _joined(groups: Sequence[tuple[str, list[Hit]]], unexplained: list[Hit], racks: Mapping[str, str]) -> list[Hit]:
    """Adds to each incident the jobs that failed in it with no cause found, and returns the rest."""
    times, taken = [hit.time for hit in unexplained], set()
    for _, hits in groups:
        rack = _rack_of(hits, racks)
        for index in range(bisect_right(times, hits[0].time - 1), bisect_right(times, hits[-1].time + TOGETHER)):
            if index not in taken and (rack is None or rack in _racks_of(unexplained[index], racks)):
                hits.append(unexplained[index])
                taken.add(index)
    return [hit for index, hit in enumerate(unexplained) if index not in taken]


def _incident(cluster: str, reason: str, hits: Sequence[Hit], racks: Mapping[str, str]) -> Incident:
    failures = list({hit.failure.attempt_id: hit.failure for hit in hits}.values())
    rack = None if reason == _STORAGE else _rack_of(hits, racks)
    start, end = min(hit.time for hit in hits), max(hit.time for hit in hits)
    users = len({each.user_name for each in failures})
    causes = Counter(each.cause for each in failures if reason == _NO_CAUSE or _reason(each.cause) != _NO_CAUSE)
    cause = "gpu.power" if reason == _POWER else causes.most_common(1)[0][0]
    return Incident(
        kind="rack" if rack and reason != _POWER else _KINDS.get(reason, "cluster"),
        cluster=cluster or None,
        summary=f"{plural(len(failures), 'job')} of {plural(users, 'user')} failed {_WHAT.get(reason, f'of {cause}')}"
        + (f" in rack {rack}" if rack else "")
        + f", within {duration(max(end - start, 1))}",
        cause=cause,
        rack=rack,
        start=as_datetime(start),
        end=as_datetime(end),
        nodes=shorten(hostlist.fold(sorted({node for hit in hits for node in hit.nodes})), 2000),
        users=users,
    )
