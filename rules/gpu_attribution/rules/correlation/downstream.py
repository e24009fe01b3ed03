"""The downstream phase: a rank or a launcher that reports a failure is usually its victim, not its cause.

Such reports may still show where the failure began: a launcher names a rank and a signal, and victims name a peer.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from signal import SIGABRT, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGKILL, SIGSEGV, SIGTERM

from gpu_attribution.engine import Phase, Ruling, Timeline, derived, downstream, located, noted, rule, unrelated, upheld
from gpu_attribution.engine.model.events import Event
from gpu_attribution.engine.text.wording import listed, natural_order, plural
from gpu_attribution.rules.correlation.common import follows_kill, parse_ranks, ranks_of
from gpu_attribution.rules.correlation.failure_window import failure_window

# 7 is SIGBUS on Linux, where the job ran. Other systems number it differently.
_FATAL_SIGNALS = (7, SIGILL, SIGFPE, SIGSEGV, SIGABRT, SIGKILL)
_SIGNALS_SENT_BY_LAUNCHERS = (SIGHUP, SIGINT, SIGKILL, SIGTERM)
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
def worker_died_of_a_signal(job: Timeline) -> Iterator[Ruling]:
    """A worker that died of SIGSEGV or the like crashed. SIGKILL alone shows where the failure began, but not why."""
    reports = job.tagged("exit")
    # A summary's later entries are workers that the launcher stopped. They count only if the first entry is missing.
    if not any(event.number("signal") or "summary" in event.tags for event in reports):
        reports += job.tagged("summary")
    deaths = [event for event in reports if event.number("signal") in _FATAL_SIGNALS and "ended" in event.fields]
    if not deaths:
        return
    timeout = failure_window(job).first_timeout
    slurm_stops = job.in_order(event for event in job.tagged("exit", "stop") if "slurm" in event.tags)
    for event in job.in_order(deaths):
        # After a collective has timed out, or one task has failed, the other workers abort or are killed.
        if follows_kill(job, event) or (timeout and job.precedes(timeout, event)):
            continue
        if "task" in event.tags and slurm_stops and job.precedes(slurm_stops[0], event):
            continue
        signal, rank = event.number("signal"), rank_of(job, event)
        worker = "a worker" if rank is None else f"rank {rank}"
        was_killed = signal == SIGKILL
        yield derived(
            event,
            "nothing says who sent the signal" if was_killed else "a launcher does not send this signal",
            name="worker-killed" if was_killed else "worker-crashed",
            cause="unknown" if was_killed else "app.crash",
            summary=f"{worker} {event.fields['ended']}",
            weight="weak" if signal == SIGABRT else "vague",
            node=event.node,
            ranks=() if rank is None else (rank,),
            tags=("died", "abort") if signal == SIGABRT else ("died",),
        )


@rule(Phase.DOWNSTREAM)
def abort_after_an_error(job: Timeline) -> Iterator[Ruling]:
    """PyTorch aborts a process whose collective failed, so an abort is a crash only on a rank with no such error."""
    aborts = [event for event in job.candidates if "abort" in event.tags]
    errors = job.tagged("timeout", "watchdog", "peer", "own-gpu") if aborts else []
    if not errors:
        return
    reporters = ranks_of(errors)
    only_lost_a_peer = bool(reporters) and not job.tagged("timeout", "watchdog", "own-gpu")
    for event in aborts:
        ranks = job.status(event).ranks
        if only_lost_a_peer and ranks and reporters.isdisjoint(ranks):
            yield upheld(event, "the other ranks lost this one, which reported nothing itself")
        else:
            yield downstream(event, "the process was aborted after a communication error", of=errors[0])


@rule(Phase.DOWNSTREAM)
def worker_left_without_a_word(job: Timeline) -> Iterator[Ruling]:
    """If other ranks lose a peer and just one worker ended by itself, the failure began there, whatever it was."""
    is_explained = any(not event.from_metrics or job.weight(event) != "weak" for event in job.candidates)
    if is_explained or not ranks_of(job.tagged("peer")):
        return
    failed = [event for event in failed_workers(job) if not follows_kill(job, event)]
    ranks = {rank_of(job, event) for event in failed}
    rank = ranks.pop() if len(ranks) == 1 else None
    if rank is not None:
        yield derived(
            failed[0],
            "every other worker that failed had lost a peer",
            name="worker-left",
            cause="unknown",
            summary=f"rank {rank} ended without an error message",
            weight="weak",
            node=failed[0].node,
            ranks=(rank,),
        )


def failed_workers(job: Timeline) -> list[Event]:
    """The launcher's reports of workers that failed by themselves: not killed by it, and not after losing a peer."""
    victims = ranks_of(job.tagged("timeout", "peer"))
    reports = job.tagged("summary") or job.in_order(job.tagged("task"))[:1]
    return [
        event
        for event in reports
        if event.number("signal") not in _SIGNALS_SENT_BY_LAUNCHERS and rank_of(job, event) not in victims
    ]


def rank_of(job: Timeline, event: Event) -> int | None:
    """The global rank that a launcher's line is about. An srun task is a rank only if srun started the ranks."""
    if event.rank is not None:
        return event.rank
    if len(job.workload.nodes) == 1 and "local_rank" in event.fields:
        return event.number("local_rank")
    return event.task if "task" in event.tags and job.placement.tasks_are_ranks else None


# What victims report


@rule(Phase.DOWNSTREAM)
def raised_while_failing(job: Timeline) -> Iterator[Ruling]:
    """An exception that a rank raises after it has lost a peer is its clean-up going wrong."""
    errors = [event for event in job.candidates if event.cause in ("app.exception", "app.crash")]
    if not errors:
        return
    losses = (event for event in job.tagged("peer", "own-gpu") if event.rank is not None and not event.cause)
    first_loss = {event.rank: event for event in reversed(job.in_order(losses))}
    for event in errors:
        loss = first_loss.get(event.rank)
        if loss and job.logged_before(loss, event):
            yield downstream(event, f"rank {event.rank} had already reported: {loss.summary}", of=loss)


@rule(Phase.DOWNSTREAM)
def error_of_another_rank(job: Timeline) -> Iterator[Ruling]:
    """When a distributed checkpoint fails, every rank prints the errors of the ranks that failed, and names them."""
    relays = {(event.source, event.rank, event.task): event for event in job.tagged("names-failed")}
    if not relays:
        return
    for event in job.candidates:
        relay = relays.get((event.source, event.rank, event.task))
        if relay and (event is relay or job.logged_before(relay, event)):
            failed = parse_ranks(relay.fields["failed"])
            yield located(event, "the line above it names the ranks that failed", ranks=failed)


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
