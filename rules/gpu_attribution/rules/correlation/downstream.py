"""The downstream phase: a rank or a launcher that reports a failure is usually its victim, not its cause.

Such reports may still show where the failure began: a launcher names a rank and a signal, and victims name a peer.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from signal import SIGABRT

from gpu_attribution.engine import Phase, Ruling, Timeline, derived, downstream, noted, rule, unrelated
from gpu_attribution.engine.model.events import Event
from gpu_attribution.engine.text.wording import listed, natural_order, plural
from gpu_attribution.rules.correlation.common import follows_kill, ranks_of
from gpu_attribution.rules.correlation.endings import CRASH_SIGNALS, FATAL_SIGNALS, endings
from gpu_attribution.rules.correlation.ranking import is_program_bug

# A rank may print an error of one of these causes once its collective has failed.
_CAUSES_OF_CLEANING_UP = ("app.exception", "app.crash")
# An aborted collective returns garbage, which the program may take for a size, a pickle or a loss.
_CAUSES_OF_GARBAGE = ("app.gpu_oom", "app.host_oom", "app.checkpoint", "app.numerics")
_CAUSES_AFTER_WAITING = (*_CAUSES_OF_CLEANING_UP, *_CAUSES_OF_GARBAGE, "app.launch", "unknown")
_REASONS_BY_TAG = {
    "timeout": "a rank that times out is waiting for another",
    "peer": "the reporter lost a peer, and is a victim",
    "exit": "a launcher reports that a worker ended, not why",
    "stop": "this is the job being stopped",
}
# A reporter that loses this many peers, which no one else loses, is itself cut off.
_MIN_PEERS_LOST_WHEN_CUT_OFF = 3
_ADDRESS_AS_HOST_NAME = re.compile(r"ip-(\d+)-(\d+)-(\d+)-(\d+)")
_ADDRESS = re.compile(r"[\d.]+|.*:.*")
_LOOPBACK = ("127.", "::1", "localhost")


# What launchers report


@rule(Phase.DOWNSTREAM)
def rank_ended_by_itself(job: Timeline) -> Iterator[Ruling]:
    """The failure began at a rank that neither waited for another nor was stopped, even if it printed no error.

    SIGSEGV or the like is a crash. A signal from outside, or a bare exit, shows where but not why.
    """
    deaths = [ending for ending in endings(job).reported if ending.kind == "signalled"]
    yield from (_derive_death(ending.event, ending.rank) for ending in deaths if ending.event)
    if deaths or is_failure_explained(job) or not ranks_of(job.tagged("peer")):
        return
    failed = endings(job).failed_first
    if len({ending.rank for ending in failed}) != 1:
        return
    _, rank, report = failed[0]
    if rank is not None and report:
        yield derived(
            report,
            "every other worker that failed had lost a peer",
            name="worker-left",
            cause="unknown",
            summary=f"rank {rank} ended without an error message",
            weight="weak",
            node=report.node,
            ranks=(rank,),
        )


def _derive_death(report: Event, rank: int | None) -> Ruling:
    signal, worker = report.number("signal"), "a worker" if rank is None else f"rank {rank}"
    was_killed = signal not in CRASH_SIGNALS
    return derived(
        report,
        "nothing says who sent the signal" if was_killed else "a launcher does not send this signal",
        name="worker-killed" if was_killed else "worker-crashed",
        cause="unknown" if was_killed else "app.crash",
        summary=f"{worker} {report.fields.get('ended', 'died')}",
        weight="vague" if signal in FATAL_SIGNALS and signal != SIGABRT else "weak",
        node=report.node,
        ranks=() if rank is None else (rank,),
        tags=("died",),
    )


def is_failure_explained(job: Timeline) -> bool:
    """Whether some candidate says more than that a rank is gone."""
    return any(not event.from_metrics or job.weight(event) != "weak" for event in job.candidates)


# What victims report


@rule(Phase.DOWNSTREAM)
def error_of_a_waiting_rank(job: Timeline) -> Iterator[Ruling]:
    """A rank whose collective fails aborts, raises while it cleans up, or computes with the garbage that it is left.

    Such an error follows from the wait.
    """
    from_dumps = job.tagged("from-dumps")
    blockers = (event for event in from_dumps if event.cause not in (None, "unknown") and job.weight(event) != "weak")
    blocker = next(blockers, None)
    in_dumps = {rank for event in from_dumps if blocker and not event.cause for rank in job.status(event).ranks}
    for event in job.candidates:
        if not event.from_job or event.cause not in _CAUSES_AFTER_WAITING or "from-dumps" in event.tags:
            continue
        rank = endings(job).rank_of(event)
        error = None if rank is None else endings(job).communication_errors.get(rank)
        if "abort" in event.tags and (reason := endings(job).reason_to_abort(event)):
            yield downstream(event, "the process was aborted after a communication error", of=reason)
        elif error and _may_follow_from(error, event) and job.logged_before(error, event):
            yield downstream(event, f"rank {rank} had already reported: {error.summary}", of=error)
        elif blocker and rank in in_dumps and _is_vague(job, event) and not job.precedes(event, blocker):
            yield downstream(event, "the dumps show this rank waiting for another", of=blocker)


def _may_follow_from(error: Event, event: Event) -> bool:
    return event.cause in _CAUSES_OF_CLEANING_UP or (event.cause in _CAUSES_OF_GARBAGE and "timeout" in error.tags)


def _is_vague(job: Timeline, event: Event) -> bool:
    return job.weight(event) != "firm" and not is_program_bug(job, event) and event.cause not in _CAUSES_OF_GARBAGE


@rule(Phase.DOWNSTREAM)
def never_a_cause(job: Timeline) -> Iterator[Ruling]:
    """NCCL timeouts, closed connections, signals and launcher summaries stay as evidence, and are never a cause."""
    for event in job.consequences:
        if job.status(event).decided_by is None:
            yield Ruling(event, _reason_for_tags(event.tags), "downstream")


@cache
def _reason_for_tags(tags: tuple[str, ...]) -> str:
    return next((_REASONS_BY_TAG[tag] for tag in tags if tag in _REASONS_BY_TAG), "it reports a failure, not its cause")


@rule(Phase.DOWNSTREAM)
def harmless_lines(job: Timeline) -> Iterator[Ruling]:
    """Corrected, non-fatal and unlisted errors end no job. Some of them are reported as findings."""
    for event in job.of_kind(lambda event: event.signature.role == "context"):
        finding, ruling = event.signature.finding, job.status(event).decided_by
        if ruling is None:
            yield unrelated(event, "not known to end a job", finding=finding)
        elif finding and ruling.standing == "downstream" and not (ruling.follows and job.is_node_fault(ruling.follows)):
            yield noted(event, event.summary, finding=finding)


# The peer that victims name. It may only have exited, so it is a lead and is never blamed.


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
    """If most reporters name one peer, the failure began there. If one reporter alone loses many, it began at that one.

    An address becomes a host's name where NCCL's or PyTorch's own lines tie the two.
    """
    reports = [event for event in job.tagged("peer") if _peer_address(event) and not follows_kill(job, event)]
    if not reports or any(_explains_lost_peers(job, event) for event in job.candidates):
        return
    hosts = _hosts_by_address(job)
    by_peer: defaultdict[str, list[Event]] = defaultdict(list)
    for event in job.in_order(reports):
        peer = hosts.get(_peer_address(event)) or job.hosts.canonical_name(_peer_address(event))
        # A rank that names its own host has lost a rank beside it, which says nothing about other hosts.
        if peer and not peer.startswith(_LOOPBACK) and (peer != event.node or not event.cause):
            by_peer[peer].append(event)
    if not by_peer:
        return
    reporters = {peer: {event.node or event.rank for event in events} for peer, events in by_peer.items()}
    everyone = set().union(*reporters.values())
    peer, *others = sorted(reporters, key=lambda name: (-len(reporters[name]), name))
    count = len(reporters[peer])
    if count > 1 and 2 * count > len(everyone) and all(len(reporters[other]) < count for other in others):
        address = _peer_address(by_peer[peer][0])
        name = f"{peer} ({address})" if address in hosts else peer
        yield from _point_at_peer(job, by_peer[peer], peer, f"{plural(count, 'reporter')} lost the same peer, {name}")
    elif len(everyone) == 1 and len(by_peer) >= _MIN_PEERS_LOST_WHEN_CUT_OFF:
        node, lost = reports[0].node, listed(sorted(by_peer, key=natural_order))
        errors = [event for events in by_peer.values() for event in events if event.cause]
        if node and errors:
            yield from _point_at_peer(job, errors, node, f"{node} alone lost {len(by_peer)} peers: {lost}")


def _point_at_peer(job: Timeline, reports: list[Event], peer: str, summary: str) -> Iterator[Ruling]:
    """Make the peer a lead. It is also the origin, if the reports are transport errors or nothing else stands."""
    errors = [event for event in reports if event.cause and job.is_candidate(event)]
    basis = (errors or reports)[0]
    lead = peer if peer[0].isalnum() else None
    yield noted(basis, f"{summary}: read its logs first", finding="lead.named_peer", lead=lead)
    has_other_cause = basis.cause != "network.transport" if errors else job.candidates
    if has_other_cause:
        return
    origin = derived(
        basis,
        "the reporters are its victims",
        name="peer-lost",
        cause=basis.cause or "unknown",
        summary=summary,
        weight="vague" if errors else "weak",
        node=None if _ADDRESS.fullmatch(peer) else peer,
        tags=("awaited",),
        lag=basis.signature.lag,
    )
    yield origin
    for event in job.candidates:
        if event.cause == "network.transport" and "peer" in event.tags:
            yield downstream(event, _REASONS_BY_TAG["peer"], of=origin.event)


def _explains_lost_peers(job: Timeline, event: Event) -> bool:
    """Peers are lost whenever a rank dies, so they are no lead once a candidate shows why one died."""
    if "peer" in event.tags or event.cause in ("unknown", "app.hang"):
        return False
    return job.weight(event) == "firm" or (job.weight(event) == "vague" and event.cause == "app.exception")


def _peer_address(event: Event) -> str:
    return (event.fields.get("peer") or event.fields.get("lost") or "").removeprefix("::ffff:").partition("%")[0]


def _hosts_by_address(job: Timeline) -> dict[str, str]:
    """The host that has each address. An address that several hosts have, such as a container bridge's, is left out."""
    owners: defaultdict[str, set[str]] = defaultdict(set)
    for fact in job.facts:
        if "address" in fact.fields and fact.node and not fact.node_assumed:
            owners[fact.fields["address"].partition("%")[0]].add(fact.node)
    for node in job.workload.nodes:
        if match := _ADDRESS_AS_HOST_NAME.match(node):
            owners[".".join(match.groups())].add(node)
    return {address: nodes.pop() for address, nodes in owners.items() if len(nodes) == 1}
