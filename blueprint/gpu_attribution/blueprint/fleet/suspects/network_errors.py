"""Each job's RDMA and port errors, as the ends of the cables that they name."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_attribution.blueprint.fleet.suspects.cabling import Cabling
from gpu_attribution.blueprint.fleet.suspects.identity import port_name
from gpu_attribution.blueprint.fleet.suspects.records import ClusterRecords
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent, StoredFailure

# Under any other verdict, the peer stopped answering because its process or its node had died.
_MAY_BE_THE_FABRIC = ("network.link", "network.transport", "network.nic", "unknown", "ambiguous")


class End(NamedTuple):
    # A node, or an address that no node is known to have.
    host: str
    port: str | None


class Trouble(NamedTuple):
    """One job's errors, each as the one or two ends that it names."""

    first: StoredDeviceEvent
    failure: StoredFailure | None
    errors: list[tuple[End, ...]]


def troubles_in(records: ClusterRecords, cabling: Cabling) -> Iterator[Trouble]:
    failures = {each.attempt_id: each for each in records.failures}
    by_job: defaultdict[int, list[StoredDeviceEvent]] = defaultdict(list)
    for event in (each for each in records.events if each.kind in ("port", "rdma")):
        failure = failures.get(event.attempt_id)
        if event.kind == "port" or (event.own and failure and failure.cause in _MAY_BE_THE_FABRIC):
            by_job[event.attempt_id].append(event)
    every = [each for own in by_job.values() for each in own]
    owners = _owners_of_addresses(records, failures, every)
    owners |= {each.peer: cable.node for each in every if each.peer and (cable := cabling.with_gid(each.peer_gid))}

    def ends(event: StoredDeviceEvent) -> tuple[End, ...]:
        near = End(event.node, event.port and port_name(event.port))
        if not (peer := event.peer):
            return (near,)
        if cable := cabling.with_gid(event.peer_gid):
            return near, End(cable.node, cable.port)
        # NCCL pairs the adapters of one rail.
        return near, End(cabling.node_at(peer) or owners.get(peer, peer), near.port)

    for attempt, events in by_job.items():
        # A port that went down explains the retries.
        events = [each for each in events if each.kind == "port" and each.own] or events
        errors = list(dict.fromkeys(map(ends, events)))
        if not any(_repaired(records, cabling, end, events[0].time) for error in errors for end in error):
            yield Trouble(events[0], failures.get(attempt), errors)


def _owners_of_addresses(
    records: ClusterRecords, failures: Mapping[int, StoredFailure], events: Sequence[StoredDeviceEvent]
) -> dict[str, str]:
    """An address is a node's if no other node, its reporters aside, was in every job that names it."""
    possible: dict[str, set[str]] = {}
    for event in events:
        if event.peer and event.peer not in records.nodes:
            nodes = set(failures[event.attempt_id].nodes.split(",")) - {event.node}
            possible[event.peer] = possible.get(event.peer, nodes) & nodes
    return {address: nodes.pop() for address, nodes in possible.items() if len(nodes) == 1}


def _repaired(records: ClusterRecords, cabling: Cabling, end: End, time: int) -> bool:
    if not records.repairs:
        return False
    cable, last = cabling.at(end.host, end.port), records.repairs.last
    at_switch = last(records.cluster, cable.switch, cable.switch_port) if cable else 0
    # The kernel and NCCL have different names for one port.
    return time < max(at_switch, records.repairs.last_of_any_part(records.cluster, end.host))
