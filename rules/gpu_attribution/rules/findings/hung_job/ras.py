"""Finds, in NCCL's RAS reports, the processes that do not answer, report an error, or lag behind their peers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from gpu_attribution.engine import Timeline
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.rules.findings.hardware.tool_outputs import tool_outputs
from gpu_attribution.rules.findings.hung_job.snapshots import Lead, Process, Reading, Snapshot, seconds_unchanged
from gpu_attribution.rules.parsers.tools.capture_script import Capture
from gpu_attribution.rules.parsers.tools.nccl_ras import REMOTE_ERROR, Communicator, Member, RankSet, RasReport
from gpu_attribution.rules.parsers.tools.py_spy import ProcessStack

# RAS declares a process dead when it has not answered for this long.
_SECONDS_UNTIL_DEAD = 60

_Key = tuple[object, ...]


class _Outliers(NamedTuple):
    members: list[Member]
    problem: str
    doubt: str | None = None


def read_reports(
    job: Timeline, snapshots: Sequence[Snapshot[RasReport]], stacks: Sequence[Snapshot[ProcessStack]]
) -> Reading:
    if not snapshots:
        return Reading()
    last, report = snapshots[-1], snapshots[-1].content
    # Reports that several nodes fetched at the same moment are no evidence of how long the state has lasted.
    history = [each for each in reversed(snapshots) if each.node == last.node]
    outliers = _find_outliers(report)
    if len(history) > 1 and _has_advanced(history[1].content, report):
        return Reading(is_advancing=True)
    if not outliers:
        return Reading()
    same = takewhile(lambda each: _describe(_find_outliers(each.content)) == _describe(outliers), history)
    unchanged_for = seconds_unchanged(each.time for each in same)
    line = outliers.members[0].line
    lead = Lead(
        processes=_identify(job, report, outliers.members, stacks),
        problem=f"{outliers.problem}, by NCCL's RAS report",
        snapshot=last,
        line=line.number,
        text=line.text,
        unchanged_for=unchanged_for,
        doubt=outliers.doubt,
    )
    return Reading(replace(lead, unchanged_for=max(unchanged_for or 0, _SECONDS_UNTIL_DEAD)) if report.dead else lead)


def _find_outliers(report: RasReport) -> _Outliers | None:
    """The best evidence first. A process that is gone or has failed also leaves its peers' counts uneven."""
    sets = [(comm, each) for comm in report.communicators.values() for each in comm.sets]
    missing = [member for _, each in sets if each.aspect == "missing" for member in each.members]
    if absent := [*report.dead, *report.unresponsive] or missing:
        are_many = 2 * len(set(map(_key, absent))) > report.world_size > 0
        problem = "stopped answering" + (" over a minute ago" if report.dead else "")
        return _Outliers(
            absent, problem, "most processes do not answer, so the one that asked may be cut off" if are_many else None
        )
    failed = [
        each for comm, each in sets if each.aspect == "error" and each.value != REMOTE_ERROR and _are_few(each, comm)
    ]
    if failed:
        return _Outliers([member for each in failed for member in each.members], f"reported: {failed[0].value}")
    return _by_counts(report) or next(_by_status(report), None)


def _by_counts(report: RasReport) -> _Outliers | None:
    """A rank that waits in one communicator falls behind in its others, so the lead is behind in the most of them."""
    behind: dict[_Key, _Outliers] = {}
    times_behind: Counter[_Key] = Counter()
    waiting: set[_Key] = set()
    alone: list[_Outliers] = []
    for comm in report.communicators.values():
        lagging: set[_Key] = set()
        ahead: set[_Key] = set()
        for operation, sets in group_by((s for s in comm.sets if s.aspect == "count"), lambda s: s.operation).items():
            first, *rest = sorted(sets, key=lambda each: int(each.value), reverse=True)
            if not rest:
                continue
            ahead.update(map(_key, first.members))
            for each in rest:
                problem = f"launched {each.value} {operation} operations, and its peers {first.value}"
                for member in each.members if _are_few(each, comm) else ():
                    behind.setdefault(_key(member), _Outliers([member], problem))
                    lagging.add(_key(member))
            if first.members and first.size < rest[0].size:
                problem = f"launched {first.value} {operation} operations, and its peers only {rest[0].value}"
                alone.append(_Outliers(first.members, problem, "the others may instead all be stuck"))
        times_behind.update(lagging)
        waiting |= ahead - lagging
    suspects = {key: count for key, count in times_behind.items() if key not in waiting}
    if not suspects:
        return alone[0] if alone else None
    most = max(suspects.values())
    found = [outliers for key, outliers in behind.items() if suspects.get(key) == most]
    return _Outliers([each.members[0] for each in found], found[0].problem)


def _by_status(report: RasReport) -> Iterator[_Outliers]:
    for comm in report.communicators.values():
        sets = sorted((each for each in comm.sets if each.aspect == "status"), key=lambda each: each.size)
        if sets and sets[0].members and sets[0].size < sets[-1].size:
            problem = f"had the status {sets[0].value}, and its peers {sets[-1].value}"
            yield _Outliers(sets[0].members, problem, "statuses also differ while a communicator is set up or closed")


def _are_few(ranks: RankSet, comm: Communicator) -> bool:
    return bool(ranks.members) and (comm.size is None or 2 * ranks.size <= comm.size)


def _key(member: Member) -> _Key:
    """Equal for one process in all of its communicators."""
    return (member.host, member.pid) if member.pid else (member.rank,)


def _describe(outliers: _Outliers | None) -> object:
    return outliers and (set(map(_key, outliers.members)), outliers.problem)


def _has_advanced(before: RasReport, after: RasReport) -> bool:
    """Whether any count rose. The text gives counts only where they differ, so a difference that is gone counts too."""
    earlier, later = _total_counts(before), _total_counts(after)
    return any(later.get(key) != total for key, total in earlier.items()) and not (after.dead or after.unresponsive)


def _total_counts(report: RasReport) -> Counter[tuple[str, str]]:
    totals: Counter[tuple[str, str]] = Counter()
    for name, comm in report.communicators.items():
        for each in comm.sets:
            if each.aspect == "count":
                totals[name, each.operation] += int(each.value) * each.size
    return totals


def _identify(
    job: Timeline, report: RasReport, members: Sequence[Member], stacks: Sequence[Snapshot[ProcessStack]]
) -> tuple[Process, ...]:
    """RAS gives a rank within a communicator. That is the global rank only if the communicator spans the job."""
    world = max(report.world_size, job.placement.stated_world_size or 0) or job.placement.world_size or 0
    global_ranks = {
        _key(member): member.rank
        for comm in report.communicators.values()
        if (comm.size or sum(each.size for each in comm.sets)) >= world
        for each in comm.sets
        for member in each.members
    }
    # Older reports list the missing processes and the missing ranks apart.
    bare_ranks = [rank for key, rank in global_ranks.items() if key == (rank,)]
    if len(bare_ranks) == len(members) == 1:
        global_ranks.setdefault(_key(members[0]), bare_ranks[0])
    captures = tool_outputs(job, Capture)
    nodes = {address: each.node for each in captures for address in each.content.values.get("addresses", "").split()}
    dumped_ranks = {(each.node, each.content.pid): each.content.rank for each in stacks if each.node}
    dumped_nodes = {each.content.rank: each.node for each in stacks if each.content.rank is not None}
    processes = []
    for member in members:
        node = nodes.get(member.host or "")
        rank = global_ranks.get(_key(member), dumped_ranks.get((node or "", member.pid)))
        processes.append(
            Process(rank, node or (None if rank is None else dumped_nodes.get(rank)), member.pid, member.host)
        )
    return tuple(dict.fromkeys(processes))
