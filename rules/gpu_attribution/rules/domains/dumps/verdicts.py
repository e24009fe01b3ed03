"""Turns the end of the waits into events, which the general rules then weigh like any others."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf
from weakref import WeakKeyDictionary

from gpu_attribution.engine import Diagnosis, Event, Finding, Phase, Ruling, Timeline, derived, doubtful, rule
from gpu_attribution.engine.correlate.ruleset import check
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK
from gpu_attribution.engine.model.definitions import Signature, Weight
from gpu_attribution.engine.model.events import Occurrence
from gpu_attribution.engine.text.wording import listed, plural, printable
from gpu_attribution.rules.correlation.signs import AWAITED, FROM_DUMPS
from gpu_attribution.rules.domains.dumps import sentences
from gpu_attribution.rules.domains.dumps.roster import Roster
from gpu_attribution.rules.domains.dumps.waits import End, Waits
from gpu_attribution.rules.parsers.dumps.model import Dump

_USUAL_TIMEOUT = 1800
# More missing dumps than this share, or than one node's, were more likely not collected.
_FEW = 0.1
_CAUSES = {
    "mismatch": "app.collective_mismatch",
    "alone": "app.collective_mismatch",
    "circle": "app.collective_mismatch",
}
_CAUSES |= {"no_dump": "unknown", "all_inside": "unknown"}
_DOUBTS = {
    "unfinished": "a rank that is one collective behind may only lack its peers' last data",
    "alone": "the other ranks may instead all be stuck outside any collective",
    "circle": "only the order of the unfinished calls shows the deadlock",
}
_rosters: WeakKeyDictionary[Timeline, Roster] = WeakKeyDictionary()


def roster_of(job: Timeline) -> Roster:
    if job not in _rosters:
        opens, closes = job.scope.window
        _rosters[job] = Roster(job.artifacts(Dump), (opens - REPORTING_SLACK, closes))
    return _rosters[job]


@rule(Phase.SCOPE)
def waits_in_the_dumps(job: Timeline) -> Iterator[Ruling]:
    """Flight Recorder dumps show whom every rank waits for. Followed across groups, the waits end at a stuck rank,
    a collective mismatch, a missing dump, or a call that all had entered."""
    if not job.artifacts(Dump):
        return
    roster = roster_of(job)
    timeouts = [event for event in job.tagged("timeout") if in_window(event.last, job.scope)]
    # After a timeout that the launcher recovered from, its dumps stay where they are.
    if all(map(job.progress_after, timeouts)) if timeouts else not roster.is_consistent():
        return
    waits = Waits(roster, {event.rank for event in timeouts if event.rank is not None})
    if not (ends := waits.ends()):
        return
    stall = _Stall(job, roster, waits, ends, confirmed=bool(timeouts))
    if stall.was_passing():
        return
    yield from stall.waiting()
    for end in ends:
        yield from stall.culprits(end)


class _Stall:
    def __init__(self, job: Timeline, roster: Roster, waits: Waits, ends: Sequence[End], *, confirmed: bool) -> None:
        self._job, self._roster, self._heads, self._confirmed = job, roster, waits.heads, confirmed
        self._culprits = {rank for end in ends for rank in end.ranks}
        self._began = min((end.call.time for end in ends if end.call.time), default=None)
        self._timeout = ends[0].call.timeout or _USUAL_TIMEOUT
        until = job.workload.end.timestamp() if job.workload.end else job.scope.as_of
        waited = max(0, until - self._began) if until and self._began else inf
        self._is_brief = not confirmed and waited < min(REPORTING_SLACK, self._timeout - 1)
        # By then the ranks had certainly stalled, and a job that was killed had not yet been.
        self._patience = self._timeout if confirmed else min(self._timeout, waited / 2)

    def was_passing(self) -> bool:
        """Some rank of a healthy job is always waiting for another."""
        if self._began and any((mark.at.time or 0) > self._began + REPORTING_SLACK for mark in self._job.progress):
            return True
        return self._is_brief and self._job.scope.terminal_state not in ("fail", "unknown")

    def waiting(self) -> Iterator[Ruling]:
        """Where no watchdog spoke, this stands in for one, so that faults are held against the time of the stall."""
        if not (ranks := sorted(self._heads.keys() - self._culprits)):
            return
        stands_in = not (self._confirmed or self._is_brief) and self._began is not None
        event = self._event(ranks[0], "ranks-wait", "unfinished calls in the dumps", ("timeout",) if stands_in else ())
        if stands_in and self._began:
            event.first = event.last = event.first._replace(earliest=self._began + self._patience)
            event.fields = {"timeout_ms": str(max(1, round(1000 * self._patience)))}
        yield Ruling(event, "a rank with an unfinished call is waiting for another", "downstream", ranks=tuple(ranks))

    def culprits(self, end: End) -> Iterator[Ruling]:
        cause = _CAUSES.get(end.kind, "app.hang")
        by_node: defaultdict[str | None, list[int]] = defaultdict(list)
        for rank in end.ranks:
            by_node[self._node_of(rank) if cause != "app.collective_mismatch" else None].append(rank)
        few = len(end.ranks) <= max(1, _FEW * self._roster.world_size) or (len(by_node) == 1 and None not in by_node)
        named: Mapping[str | None, list[int]] = by_node if by_node and (few or end.kind != "no_dump") else {None: []}
        weight: Weight = (
            "weak" if cause == "unknown" or self._is_brief else "firm" if end.kind == "mismatch" else "vague"
        )
        for node, ranks in named.items():
            witness = next(rank for rank in (*ranks, *end.waiting) if rank in self._roster.dumps)
            ruling = derived(
                self._event(witness, "", "", ()),
                "the waits in the Flight Recorder dumps end here",
                name=f"dumps-{end.kind.replace('_', '-')}",
                cause=cause,
                summary=sentences.problem(self._roster, end, end.ranks),
                weight=weight,
                node=node,
                ranks=ranks,
                tags=(FROM_DUMPS, AWAITED) if end.kind in ("absent", "frozen") else (FROM_DUMPS,),
            )
            yield ruling
            if end.kind in _DOUBTS:
                yield doubtful(ruling.event, _DOUBTS[end.kind])
            elif self._job.has_job_log and not self._confirmed and end.kind != "mismatch":
                yield doubtful(ruling.event, "no timeout in the log confirms that the ranks went on waiting")

    def _event(self, rank: int, name: str, summary: str, tags: tuple[str, ...]) -> Event:
        """What stopped a rank may be logged at any time until its peers give up."""
        text = sentences.standing(self._roster, self._roster.dumps[rank], self._heads.get(rank))
        latest = self._began and self._began + self._patience
        at = Occurrence(0, text.encode(errors="replace"), self._began, self._began, latest)
        signature = Signature(id=name, pattern="", role="downstream", summary=summary, tags=(FROM_DUMPS, *tags))
        return Event(signature, replace(self._roster.files[rank].source, log_class="job"), at, at)

    def _node_of(self, rank: int) -> str | None:
        job, world = self._job, self._roster.world_size
        node, assumed = job.placement.node_of(rank)
        if node and not assumed:
            return node
        files = self._roster.files
        if rank in files and (folder := files[rank].source.node) and self._is_spread_over_nodes:
            return folder
        if job.placement.world_size == world or job.workload.scheduler == "kueue":
            return node
        per_node, spare = divmod(world, len(job.workload.nodes) or world + 1)
        return job.workload.nodes[rank // per_node] if per_node and not spare else None

    @cached_property
    def _is_spread_over_nodes(self) -> bool:
        """Dumps that all lie under one node's name may only have been gathered there."""
        return len({file.source.node for file in self._roster.files.values()} - {None}) > 1


@check
def incomplete_dumps(job: Timeline, diagnosis: Diagnosis) -> Iterator[Finding]:
    """Says which ranks left no Flight Recorder dump, and which dumps are of another time and were not used."""
    if not job.artifacts(Dump) or diagnosis.terminal_state == "pass":
        return
    roster = roster_of(job)
    if roster.stale:
        names = listed([each.source.name for each in roster.stale])
        summary = f"{plural(len(roster.stale), 'dump')} not used, being of another run or an earlier moment: {names}"
        yield Finding(id="dump.stale", summary=printable(summary))
    elif not roster.is_consistent() and not any(FROM_DUMPS in event.tags for event in job.events):
        yield Finding(id="dump.stale", summary="The dumps were written at different moments of a job that was moving.")
    if roster.dumps and (missing := roster.missing):
        yield Finding(
            id="dump.missing",
            summary=f"No usable Flight Recorder dump of {sentences.ranks(missing)}, of {roster.world_size:,} ranks.",
            fix="Point TORCH_FR_DUMP_TEMP_FILE at a shared folder, and leave the ranks time to write.",
            confirm="Look for the files on those ranks' nodes. If there are none, read those nodes' kernel logs.",
        )
