"""Downstream: the peer that many reporters name is a lead. It may only have exited, so it is never blamed."""

import re
from collections import defaultdict
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, downstream, noted, rule
from gpu_attribution.engine.text.wording import listed, natural_order, plural
from gpu_attribution.rules.correlation.signs import AWAITED, follows_kill

LEAD = "lead.named_peer"

# One reporter that loses this many peers, which no one else loses, is itself cut off.
_MANY_PEERS = 3
_NAMED_FOR_ITS_ADDRESS = re.compile(r"ip-(\d+)-(\d+)-(\d+)-(\d+)")
_LOOPBACK = ("127.", "::1", "localhost")


@rule(Phase.DOWNSTREAM)
def reachable_before(job: Timeline) -> Iterator[Ruling]:
    """Ranks that have trained together could reach each other, so a peer that no longer answers is gone or cut off."""
    steps = {mark.step for mark in job.progress}
    for event in job.candidates:
        # Connections are still being made during the first step.
        if "unreachable" in event.tags and len(steps - {mark.step for mark in job.progress_since(event)}) > 1:
            yield downstream(event, "the ranks had been training together, so the settings were right")


@rule(Phase.DOWNSTREAM)
def named_peer(job: Timeline) -> Iterator[Ruling]:
    """When most reporters name one peer, the failure began there; when one reporter alone loses many, at that one.

    An address becomes a host's name where NCCL's or PyTorch's own lines tie the two.
    """
    reports = [event for event in job.tagged("peer") if _address_in(event) and not follows_kill(job, event)]
    if not reports or any(_says_why(job, event) for event in job.candidates):
        return
    hosts = _hosts_by_address(job)
    naming: defaultdict[str, list[Event]] = defaultdict(list)
    for event in job.in_order(reports):
        peer = hosts.get(_address_in(event)) or job.hosts.canonical_name(_address_in(event))
        # A rank may name its own host, for a rank beside it; that says nothing of other hosts.
        if peer and not peer.startswith(_LOOPBACK) and (peer != event.node or not event.cause):
            naming[peer].append(event)
    if not naming:
        return
    reporters = {peer: {_speaker(event) for event in events} for peer, events in naming.items()}
    everyone = set().union(*reporters.values())
    peer, *others = sorted(reporters, key=lambda name: (-len(reporters[name]), name))
    count = len(reporters[peer])
    if count > 1 and 2 * count > len(everyone) and all(len(reporters[other]) < count for other in others):
        address = _address_in(naming[peer][0])
        name = f"{peer} ({address})" if address in hosts else peer
        yield from _lead(job, naming[peer], peer, f"{plural(count, 'reporter')} lost the same peer, {name}")
    elif len(everyone) == 1 and len(naming) >= _MANY_PEERS and (node := reports[0].node):
        events = [event for each in naming.values() for event in each if event.cause]
        lost = listed(sorted(naming, key=natural_order))
        yield from _lead(job, events, node, f"{node} alone lost {len(naming)} peers: {lost}") if events else ()


def _lead(job: Timeline, reports: list[Event], peer: str, sentence: str) -> Iterator[Ruling]:
    retries = [event for event in reports if event.cause and job.status(event).standing == "candidate"]
    basis, is_name = (retries or reports)[0], not re.fullmatch(r"[\d.]+|.*:.*", peer)
    yield noted(basis, f"{sentence}: read its logs first", finding=LEAD, lead=peer if peer[0].isalnum() else None)
    if (retries and basis.cause != "network.transport") or (not retries and job.candidates):
        return
    ruling = derived(
        basis,
        "the reporters are its victims",
        name="peer-lost",
        cause=basis.cause or "unknown",
        summary=sentence,
        weight="vague" if retries else "weak",
        node=peer if is_name else None,
        tags=(AWAITED,),
        lag=basis.signature.lag,
    )
    yield ruling
    rest = (event for event in job.candidates if event.cause == "network.transport" and "peer" in event.tags)
    yield from (downstream(event, "the reporter lost a peer, and is a victim", of=ruling.event) for event in rest)


def _says_why(job: Timeline, event: Event) -> bool:
    """Peers are lost whenever a rank dies, so they are no lead once something shows why one did."""
    if "peer" in event.tags or event.cause in ("unknown", "app.hang"):
        return False
    return job.weight(event) == "firm" or (job.weight(event) == "vague" and event.cause == "app.exception")


def _address_in(event: Event) -> str:
    return (event.fields.get("peer") or event.fields.get("lost") or "").removeprefix("::ffff:").partition("%")[0]


def _speaker(event: Event) -> str | int | None:
    return event.node or event.rank


def _hosts_by_address(job: Timeline) -> dict[str, str]:
    """An address that several hosts have, as a container bridge's, names none."""
    owners: defaultdict[str, set[str]] = defaultdict(set)
    for fact in job.facts:
        if "address" in fact.fields and fact.node and not fact.node_assumed:
            owners[fact.fields["address"].partition("%")[0]].add(fact.node)
    for node in job.workload.nodes:
        if match := _NAMED_FOR_ITS_ADDRESS.match(node):
            owners[".".join(match.groups())].add(node)
    return {address: nodes.pop() for address, nodes in owners.items() if len(nodes) == 1}
