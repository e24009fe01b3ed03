"""Finds the host ports, switch ports and switches on which RDMA errors concentrate.

An error names two ends, and the one that reports it is usually the victim. A job counts against the ends that most of
its errors have in common. With a single error that is both ends, and other jobs must tell them apart.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from gpu_attribution.blueprint.fleet.suspects import outliers
from gpu_attribution.blueprint.fleet.suspects.cabling import Cabling
from gpu_attribution.blueprint.fleet.suspects.model import Detection
from gpu_attribution.blueprint.fleet.suspects.outliers import NAMED, Outlier, PeerRates, UnitFailure
from gpu_attribution.blueprint.fleet.suspects.records import ClusterRecords, port_name
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent, StoredFailure, Usage
from gpu_attribution.engine.text.wording import listed, natural_order

# A switch needs this much more evidence than a host: it costs more to take out, and chance errors add up on it.
_SWITCH_THRESHOLD_FACTOR = 10


class _Endpoint(NamedTuple):
    # A node, or an address that no node is known to have.
    host: str
    port: str | None


class _JobErrors(NamedTuple):
    """One job's network errors, each as the one or two endpoints that it names."""

    first: StoredDeviceEvent
    failure: StoredFailure | None
    errors: list[tuple[_Endpoint, ...]]

    @property
    def endpoints(self) -> set[_Endpoint]:
        return {end for error in self.errors for end in error}

    def common_units(self, unit_of: Callable[[_Endpoint], str | None]) -> tuple[str, ...]:
        """Every unit that is in most of the errors. The most frequent one may be a victim that lost two peers."""
        counts = Counter(unit for error in self.errors for unit in set(map(unit_of, error)) if unit)
        half = len(self.errors) / 2
        found = [unit for unit in counts if counts[unit] > half] or [unit for unit in counts if counts[unit] == half]
        return tuple(sorted(found))


def _compare(
    jobs: Iterable[_JobErrors], unit_of: Callable[[_Endpoint], str | None], known: Mapping[str, Usage], unknown: Usage
) -> tuple[list[UnitFailure], dict[str, outliers.Exposure], dict[str, float]]:
    """The failures that count against hosts or switches, with each unit's exposure and expected number of failures."""
    named = []
    for job in jobs:
        if units := job.common_units(unit_of):
            named.append((job, units, job.failure is not None and outliers.is_early(job.failure)))
    rates = PeerRates(((units, early) for _, units, early in named), known)
    usage = {unit: known.get(unit, unknown) for _, units, _ in named for unit in units}
    failures = []
    for (first, failure, _), units, early in named:
        family = failure.family if failure else str(first.attempt_id)
        rate = min(rates.rate(unit, usage[unit], early) for unit in units)
        user = (f"user {first.user_name}",) if first.kind == "rdma" else ()
        failures.append(UnitFailure(first.attempt_id, first.time, first.user_name, family, units, NAMED, rate, user))
    exposure = {unit: outliers.exposure_of(usage[unit]) for unit in usage}
    return failures, exposure, {unit: rates.expected(unit, usage[unit]) for unit in usage}


def find_fabric_suspects(records: ClusterRecords, cabling: Cabling) -> Iterator[Detection]:
    jobs = {job.first.attempt_id: job for job in _network_errors(records, cabling)}
    if not jobs:
        return
    hosts = {node: Usage(usage.jobs, usage.networked_seconds) for node, usage in records.nodes.items()}
    for switch in _suspect_switches(records, cabling, jobs, hosts):
        yield switch
        # An error that names no adapter cannot be tied to a switch, but may well come from this one.
        portless = {_Endpoint(node, None) for node in switch.suspect.nodes}
        explained = set(switch.attempts)
        jobs = {key: job for key, job in jobs.items() if key not in explained and portless.isdisjoint(job.endpoints)}
    yield from _suspect_ports(records, cabling, jobs, hosts)


def _suspect_switches(
    records: ClusterRecords, cabling: Cabling, jobs: Mapping[int, _JobErrors], hosts: Mapping[str, Usage]
) -> Iterator[Detection]:
    # A node's usage is divided among its cables.
    shares: defaultdict[str, list[list[float]]] = defaultdict(list)
    for cable in cabling.cables:
        cables = len(cabling.of_node[cable.node])
        shares[cable.switch].append([amount / cables for amount in hosts.get(cable.node, Usage())])
    usage = {switch: Usage(*map(sum, zip(*shares[switch], strict=True))) for switch in shares}

    def switch_of(end: _Endpoint) -> str | None:
        cable = cabling.at(end.host, end.port)
        return cable.switch if cable else None

    failures, exposure, expected = _compare(jobs.values(), switch_of, usage, Usage())
    # Each host is a confounder, so that one bad cable does not make its switch a suspect.
    failures = [
        each._replace(confounders=each.confounders + jobs[each.attempt].common_units(lambda end: end.host))
        for each in failures
    ]
    for outlier in outliers.find_outliers(failures, exposure, _SWITCH_THRESHOLD_FACTOR * max(len(hosts), 1000)):
        switch, decided = outlier.units[0], len(outlier.units) == 1
        nodes = {cable.node for cable in cabling.cables if cable.switch in outlier.units}
        yield outlier.detection(
            records.cluster,
            expected[switch],
            decided=decided,
            kind="switch",
            name=" or ".join(outlier.units),
            nodes=tuple(sorted(nodes, key=natural_order)),
            reason=f"{outlier.describe('RDMA failure', expected[switch])}, on several of its ports",
            advice="Check the switch and its uplinks; its nodes are not at fault.",
            switch=switch if decided else None,
        )


def _suspect_ports(
    records: ClusterRecords, cabling: Cabling, jobs: Mapping[int, _JobErrors], hosts: Mapping[str, Usage]
) -> Iterator[Detection]:
    # An unknown address is assumed to have run as much as the busiest node, which errs in its favour.
    busiest = max(hosts.values(), key=lambda usage: usage.seconds, default=Usage())
    failures, exposure, expected = _compare(jobs.values(), lambda end: end.host, hosts, busiest)
    for outlier in outliers.find_outliers(failures, exposure, len(hosts)):
        host = outlier.units[0]
        # A port that is known both by name and by an unknown address has its errors split between the two, and its
        # neighbour then seems the worst. So a host must still stand out without the errors that name such an address.
        others = Counter(unit for each in outlier.failures for unit in each.units if unit != host)
        if address := next((unit for unit, _ in others.most_common() if unit not in hosts), None):
            rest = [each._replace(units=(host,)) for each in outlier.failures if address not in each.units]
            if not any(outliers.find_outliers(rest, exposure, len(hosts))):
                outlier = outlier._replace(units=tuple(dict.fromkeys((*outlier.units, address))))
        ends = [end for each in outlier.failures for end in jobs[each.attempt].endpoints]
        ports = Counter(end.port for end in ends if end.host == host and end.port)
        yield _port_detection(records, cabling, outlier, ports, expected[host])


def _port_detection(
    records: ClusterRecords, cabling: Cabling, outlier: Outlier, ports: Counter[str], expected: float
) -> Detection:
    host, decided = outlier.units[0], len(outlier.units) == 1
    port = _dominant_port(cabling, host, ports) if decided else None
    cable = cabling.at(host, port) if decided else None
    name = f"{host} {port}" if port else host
    advice = "Check the cable and both its ends."
    if not decided:
        name = f"one of {listed(sorted(outlier.units), 6)}"
        advice = "Read the error counters at each end, or split them between jobs."
    elif host not in records.nodes:
        advice = "Find the node that has this address, and check its cable; a cabling file can list addresses."
    if cable:
        name = f"{cable.switch} port {cable.switch_port or '?'}, to {name}"
        port = port or cable.port or None
    return outlier.detection(
        records.cluster,
        expected,
        decided=decided,
        kind="switch_port" if cable else "host_port",
        name=name,
        nodes=tuple(sorted((each for each in outlier.units if each in records.nodes), key=natural_order)),
        reason=outlier.describe("RDMA failure", expected),
        advice=advice,
        port=port,
        switch=cable.switch if cable else None,
        switch_port=(cable.switch_port or None) if cable else None,
    )


def _dominant_port(cabling: Cabling, host: str, jobs_of_port: Counter[str]) -> str | None:
    """The port of a host that at least two thirds of its failures name, if there is one."""
    # One port has several names. The cabling's is preferred, then the adapter's (mlx5_0), then the kernel's (ib0).
    cabled = [port for port in jobs_of_port if port in cabling.of_node.get(host, ())]
    ports = cabled or [port for port in jobs_of_port if "_" in port] or list(jobs_of_port)
    total = sum(jobs_of_port[port] for port in ports)
    return next((port for port in ports if 3 * jobs_of_port[port] >= 2 * total), None)


def _network_errors(records: ClusterRecords, cabling: Cabling) -> Iterator[_JobErrors]:
    """Each job's port and RDMA errors, unless one of their endpoints has been repaired since."""
    failures = {each.attempt_id: each for each in records.failures}
    by_job: defaultdict[int, list[StoredDeviceEvent]] = defaultdict(list)
    for event in records.events:
        # With most causes, an RDMA peer stopped answering because its process or its node had died.
        failure = failures.get(event.attempt_id) if event.kind == "rdma" and event.own else None
        if event.kind == "port" or (failure and records.cause_of(failure).may_be_fabric_fault):
            by_job[event.attempt_id].append(event)
    owners = _owners_of_addresses(records, cabling, failures, [each for events in by_job.values() for each in events])

    def endpoints(event: StoredDeviceEvent) -> tuple[_Endpoint, ...]:
        near = _Endpoint(event.node, event.port and port_name(event.port))
        if not event.peer:
            return (near,)
        if cable := cabling.with_gid(event.peer_gid):
            return near, _Endpoint(cable.node, cable.port)
        # NCCL connects the adapters of one rail, so the peer's port has the same name as the reporter's.
        return near, _Endpoint(owners.get(event.peer, event.peer), near.port)

    for attempt, events in by_job.items():
        # A port that went down explains the retries, which then say nothing more.
        events = [each for each in events if each.kind == "port" and each.own] or events
        job = _JobErrors(events[0], failures.get(attempt), list(dict.fromkeys(map(endpoints, events))))
        if not records.repairs or all(job.first.time >= _last_repair(records, cabling, end) for end in job.endpoints):
            yield job


def _owners_of_addresses(
    records: ClusterRecords, cabling: Cabling, failures: Mapping[int, StoredFailure], events: list[StoredDeviceEvent]
) -> dict[str, str]:
    """The node behind each peer address, where that can be worked out.

    The cabling settles it, by address or GID. Else it is the only node, reporters aside, in every job that names it.
    """
    candidates: dict[str, set[str]] = {}
    by_gid = {}
    for event in events:
        if not event.peer:
            continue
        if cable := cabling.with_gid(event.peer_gid):
            by_gid[event.peer] = cable.node
        if event.peer not in records.nodes:
            nodes = set(failures[event.attempt_id].nodes.split(",")) - {event.node}
            candidates[event.peer] = candidates.get(event.peer, nodes) & nodes
    by_jobs = {address: nodes.pop() for address, nodes in candidates.items() if len(nodes) == 1}
    return by_jobs | by_gid | cabling.node_by_address


def _last_repair(records: ClusterRecords, cabling: Cabling, end: _Endpoint) -> int:
    cable = cabling.at(end.host, end.port)
    of_switch = records.repairs.last(records.cluster, cable.switch, cable.switch_port) if cable else 0
    # Any repair on the host counts, because the kernel and NCCL have different names for the same port.
    return max(of_switch, records.repairs.last_of_any_part(records.cluster, end.host))
