"""Finds incidents: jobs that failed together for one reason. An incident counts against none of their nodes."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_attribution.blueprint.core.periods import DAY, as_datetime
from gpu_attribution.blueprint.fleet.suspects.model import Incident, IncidentKind
from gpu_attribution.blueprint.fleet.suspects.records import ClusterRecords
from gpu_attribution.blueprint.store.history.reading import StoredFailure
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.wording import duration, plural, shorten
from gpu_attribution.rules.findings.history import poisson_tail

# Failures this close together may have one cause, because a watchdog waits this long.
_WINDOW_SECONDS = 600
_BRAKE_WINDOW_SECONDS = 120
# The accepted probability that a cluster shows any false incident for one reason.
_MAX_FALSE_ALARM_CHANCE = 0.02
# Jobs may fail this many times more often in busy hours than on average.
_BUSY_HOUR_FACTOR = 2
_MIN_JOBS_IN_CLUSTER = 3
_MIN_JOBS_IN_RACK = 2

# Failures are grouped by a reason: one of these two, a shared component, or else the id of their cause.
_POWER, _NO_CAUSE = "power", "no cause"
_SHARED_COMPONENTS = ("storage", "network", "nvlink")
_KINDS: dict[str, IncidentKind] = {_POWER: "power", "storage": "file_system", "network": "network"}
_HOW_THEY_FAILED = {
    _POWER: "as the power supply braked their GPUs",
    _NO_CAUSE: "with no cause found",
    "storage": "on a file system",
    "network": "on the network",
    "nvlink": "on NVLink",
}

# The rack of each node.
Racks = Mapping[str, str]


class _FailedJob(NamedTuple):
    time: int
    failure: StoredFailure
    # The nodes on which the failure began, if any are known.
    nodes: Sequence[str]


def find_incidents(records: ClusterRecords, racks: Racks, seconds: int) -> Iterator[tuple[Incident, list[int]]]:
    """Each incident, with the ids of its attempts. `seconds` is the length of the period."""
    incidents = [(_POWER, jobs) for jobs in _power_brakes(records)]
    braked = {job.failure.attempt_id for _, jobs in incidents for job in jobs}
    by_reason: defaultdict[str, list[_FailedJob]] = defaultdict(list)
    for failure in records.failures:
        if failure.attempt_id not in braked:
            nodes = failure.origins.split(",") if failure.origins else ()
            by_reason[_reason_of(records.cause_of(failure))].append(_FailedJob(failure.onset, failure, nodes))
    if records.failures:  # the store may be younger than the period
        seconds = max(min(seconds, records.failures[-1].onset - records.failures[0].onset), DAY)

    unexplained = by_reason.pop(_NO_CAUSE, [])
    for reason, jobs in sorted(by_reason.items()):
        its_racks = {} if reason == "storage" else racks  # a file system belongs to no rack
        incidents += ((reason, burst) for burst in _find_bursts(jobs, its_racks, seconds))
    unexplained = _add_to_incidents([jobs for _, jobs in incidents], unexplained, racks)
    incidents += ((_NO_CAUSE, burst) for burst in _find_bursts(unexplained, racks, seconds))
    for reason, jobs in incidents:
        yield _describe(records, reason, jobs, racks), [job.failure.attempt_id for job in jobs]


def _reason_of(cause: Cause) -> str:
    if cause.component in _SHARED_COMPONENTS:
        return cause.component
    return _NO_CAUSE if cause.may_be_node_fault else cause.id


def _power_brakes(records: ClusterRecords) -> Iterator[list[_FailedJob]]:
    """A power brake on several nodes at once is an incident, whatever the jobs then died of."""
    failures = {each.attempt_id: each for each in records.failures}
    runs: list[list[_FailedJob]] = []
    for event in records.events:
        failure = failures.get(event.attempt_id) if event.kind == "power" else None
        if failure and event.time - _BRAKE_WINDOW_SECONDS <= failure.onset <= event.time + 3 * _WINDOW_SECONDS:
            if not runs or event.time - runs[-1][-1].time > _BRAKE_WINDOW_SECONDS:
                runs.append([])
            runs[-1].append(_FailedJob(event.time, failure, [event.node]))
    for run in runs:
        if len({job.failure.attempt_id for job in run}) > 1 and len({job.nodes[0] for job in run}) > 1:
            yield run


def _find_bursts(jobs: Sequence[_FailedJob], racks: Racks, seconds: int) -> list[list[_FailedJob]]:
    """The bursts of failures across the cluster; and among the remaining jobs, the bursts within each rack."""
    bursts = _bursts(jobs, len(jobs), len(jobs) / seconds, _MIN_JOBS_IN_CLUSTER)
    if not racks:
        return bursts
    in_bursts = {job.failure.attempt_id for burst in bursts for job in burst}
    by_rack: defaultdict[str, list[_FailedJob]] = defaultdict(list)
    for job in jobs:
        its_racks = _racks_of(job, racks)
        if len(its_racks) == 1 and job.failure.attempt_id not in in_bursts:
            by_rack[its_racks.pop()].append(job)
    total = sum(map(len, by_rack.values()))
    mean_per_rack = total / len(set(racks.values()))
    for in_rack in by_rack.values():
        rate = max(mean_per_rack, len(in_rack) - _MIN_JOBS_IN_RACK) / seconds
        bursts += _bursts(in_rack, total, rate, _MIN_JOBS_IN_RACK)
    return bursts


def _bursts(jobs: Sequence[_FailedJob], windows: int, rate: float, size: int) -> list[list[_FailedJob]]:
    """The windows in which at least `size` independent jobs failed. Windows that overlap are merged."""
    # A burst must also be unlikely by chance, in any of that many `windows` and at `rate` failures a second.
    while windows * poisson_tail(size - 1, _BUSY_HOUR_FACTOR * rate * _WINDOW_SECONDS) > _MAX_FALSE_ALARM_CHANCE:
        size += 1
    times = [job.time for job in jobs]
    bursts: list[list[_FailedJob]] = []
    taken_until = 0
    for start in range(len(times) - size + 1):
        if times[start + size - 1] - times[start] > _WINDOW_SECONDS:
            continue
        end = bisect_right(times, times[start] + _WINDOW_SECONDS)
        if end > taken_until and _independent_jobs(jobs[start:end]) >= size:
            if start >= taken_until:
                bursts.append([])
            bursts[-1] += jobs[max(start, taken_until) : end]
            taken_until = end
    return bursts


def _independent_jobs(jobs: Sequence[_FailedJob]) -> int:
    """Jobs on the same nodes may share a node's fault, and one user's jobs a program, so each such set counts once."""
    failures = [job.failure for job in jobs]
    places = {each.blamed or each.nodes for each in failures}
    sources = {each.blamed or each.user_name or each.family for each in failures}
    return min(len(places), len(sources))


def _racks_of(job: _FailedJob, racks: Racks) -> set[str]:
    return {racks.get(node, "") for node in job.nodes or job.failure.nodes.split(",")}


def _common_rack(jobs: Sequence[_FailedJob], racks: Racks) -> str | None:
    common = set.intersection(*(_racks_of(job, racks) for job in jobs)) - {""}
    return common.pop() if len(common) == 1 else None


def _add_to_incidents(
    incidents: Sequence[list[_FailedJob]], unexplained: list[_FailedJob], racks: Racks
) -> list[_FailedJob]:
    """Appends to each incident the jobs that failed during it with no cause found. Returns the other jobs."""
    times = [job.time for job in unexplained]
    taken = set()
    for jobs in incidents:
        rack = _common_rack(jobs, racks)
        for index in range(bisect_left(times, jobs[0].time), bisect_right(times, jobs[-1].time + _WINDOW_SECONDS)):
            if index not in taken and (rack is None or rack in _racks_of(unexplained[index], racks)):
                jobs.append(unexplained[index])
                taken.add(index)
    return [job for index, job in enumerate(unexplained) if index not in taken]


def _describe(records: ClusterRecords, reason: str, jobs: Sequence[_FailedJob], racks: Racks) -> Incident:
    failures = list({job.failure.attempt_id: job.failure for job in jobs}.values())
    rack = None if reason == "storage" else _common_rack(jobs, racks)
    start, end = min(job.time for job in jobs), max(job.time for job in jobs)
    users = len({each.user_name for each in failures})
    cause = _main_cause(records, reason, failures)
    how = _HOW_THEY_FAILED.get(reason, "as their nodes went down" if cause.kind == "node_lost" else f"of {cause.id}")
    where = f" in rack {rack}" if rack else ""
    how_many = f"{plural(len(failures), 'job')} of {plural(users, 'user')}"
    return Incident(
        kind="rack" if rack and reason != _POWER else _KINDS.get(reason, "cluster"),
        cluster=records.cluster or None,
        summary=f"{how_many} failed {how}{where}, within {duration(max(end - start, 1))}",
        cause=cause.id,
        rack=rack,
        start=as_datetime(start),
        end=as_datetime(end),
        nodes=shorten(hostlist.fold(sorted({node for job in jobs for node in job.nodes})), 2000),
        users=users,
    )


def _main_cause(records: ClusterRecords, reason: str, failures: Sequence[StoredFailure]) -> Cause:
    """The cause that an incident is listed under: the most common one among the failures that have a cause."""
    causes = [records.cause_of(each) for each in failures]
    if reason == _POWER:
        return next((each for each in records.ruleset.causes.values() if each.kind == "power_fault"), causes[0])
    explained = [each for each in causes if _reason_of(each) != _NO_CAUSE] or causes
    counts = Counter(each.id for each in explained)
    return max(explained, key=lambda each: counts[each.id])
