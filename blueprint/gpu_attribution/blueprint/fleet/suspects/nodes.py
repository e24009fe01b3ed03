"""Finds the nodes that fail too often, both from faults that name them and from failures that name no node."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpu_attribution.blueprint.core.periods import DAY, HOUR
from gpu_attribution.blueprint.fleet.suspects import outliers
from gpu_attribution.blueprint.fleet.suspects.model import Detection
from gpu_attribution.blueprint.fleet.suspects.outliers import NAMED, Outlier, PeerRates, UnitFailure
from gpu_attribution.blueprint.fleet.suspects.records import ClusterRecords
from gpu_attribution.blueprint.store.history.reading import StoredFailure, Usage
from gpu_attribution.blueprint.store.history.rows import PARTITION, USER, group_names
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.wording import natural_order, shorten

_FEW_FAILURES = 60
# A node as it was before its repair is a unit of its own, named with this prefix.
_BEFORE_REPAIR = "former "

# A kind and a name in `ClusterRecords.usage`.
_Group = tuple[str, str]


def find_suspect_nodes(records: ClusterRecords) -> Iterator[Detection]:
    named = list(_named_failures(records))
    failures = [*named, *unexplained_failures(records)]
    rate = mean_failure_rate(records, failures)
    causes = {each.attempt_id: each.cause for each in records.failures}
    found: set[str] = set()
    for outlier in find_node_outliers(records, failures):
        found.update(outlier.units)
        yield _detection(records, outlier, rate, causes)
    # A node that stands out only if one user's jobs all count is listed as undecided.
    uncapped = [each._replace(confounders=()) for each in named if each.units[0] not in found]
    for outlier in find_node_outliers(records, uncapped):
        yield _detection(records, outlier, rate, causes, too_few_users=True)


def find_node_outliers(records: ClusterRecords, failures: Sequence[UnitFailure]) -> Iterator[Outlier]:
    """Failures from before a repair count against the node as it was, or its neighbours would be blamed for them."""
    former = {_BEFORE_REPAIR + node: usage for node, usage in records.usage_before_repair.items()}
    exposure = {unit: outliers.exposure_of(usage) for unit, usage in {**records.nodes, **former}.items()}
    for outlier in outliers.find_outliers(failures, exposure, len(records.nodes)):
        if not any(unit.startswith(_BEFORE_REPAIR) for unit in outlier.units):
            yield outlier


def mean_failure_rate(records: ClusterRecords, failures: Sequence[UnitFailure]) -> float:
    """How many failures count against an average node, per second of its jobs."""
    seconds = sum(usage.seconds for usage in records.nodes.values())
    return sum(len(each.units) for each in failures) / max(seconds, DAY)


def unexplained_failures(records: ClusterRecords) -> list[UnitFailure]:
    """The failures that blame no node, but that a node can cause. Each counts against all of its job's nodes.

    A job is expected to fail as often as the jobs of its user, its account or its partition, whichever is the most.
    """
    failures = [each for each in records.failures if not each.blamed and records.cause_of(each).may_be_node_fault]
    # Many jobs have the same user, account, partition and size, so their groups are worked out once.
    profiles = [(each.user_name, each.account, each.partition_name, each.nodes.count(",") + 1) for each in failures]
    groups = {profile: list(group_names(*profile).items()) for profile in set(profiles)}
    members: defaultdict[tuple[_Group, bool], list[StoredFailure]] = defaultdict(list)
    for failure, profile in zip(failures, profiles, strict=True):
        early = outliers.is_early(failure)
        for group in groups[profile]:
            members[group, early].append(failure)
    rates = {key: _group_rate(records, *key, of_group) for key, of_group in members.items()}

    repaired_at = records.repairs.in_cluster(records.cluster)
    found = []
    for failure, profile in zip(failures, profiles, strict=True):
        nodes, user, early = failure.nodes.split(","), failure.owner, outliers.is_early(failure)
        if not repaired_at.keys().isdisjoint(nodes):
            nodes = [_BEFORE_REPAIR + node if failure.onset < repaired_at.get(node, 0) else node for node in nodes]
        rate = max([rates[group, early] for group in groups[profile]])
        kind = outliers.EARLY if early else outliers.LATE
        found.append(UnitFailure(failure.attempt_id, failure.onset, user, failure.family, nodes, kind, rate, (user,)))
    return found


def _group_rate(records: ClusterRecords, group: _Group, early: bool, failures: Sequence[StoredFailure]) -> float:
    """A group's early failures per job, or its later failures per second."""
    kind, name = group
    usage = records.usage[kind].get(name, Usage())
    work, min_work = (usage.jobs, 1) if early else (usage.seconds, HOUR)
    # One failure says little about a user or an account, which may have run only a few jobs.
    count = len(failures) if kind == PARTITION else len(failures) - 1
    rate = count / max(work, min_work)
    if kind == USER or len(failures) > _FEW_FAILURES:
        return rate
    # With few failures, one bad node would raise the rate enough to look normal. So the rate is also computed
    # without the worst node, as if all of that node's work had been in this group.
    [(worst_node, its_failures)] = Counter(node for each in failures for node in each.nodes.split(",")).most_common(1)
    its_usage = records.nodes.get(worst_node, Usage())
    other_work = work - (its_usage.jobs if early else its_usage.seconds)
    return min(rate, (len(failures) - its_failures + 1) / other_work) if other_work >= min_work else rate


def _named_failures(records: ClusterRecords) -> Iterator[UnitFailure]:
    """One failure for each node that a diagnosis blamed."""
    blaming = (failure for failure in records.failures if failure.blamed)
    faults = [(failure, node) for failure in blaming for node in failure.blamed.split(",") if node in records.nodes]
    rates = PeerRates((((node,), outliers.is_early(failure)) for failure, node in faults), records.nodes)
    # A partition of newer hardware may fail far more often than the rest, so its own rate counts if that is higher.
    partition_seconds: Counter[str] = Counter()
    for name, usage in records.usage[PARTITION].items():
        partition_seconds[name.partition(":")[2]] += int(usage.node_seconds)
    of_partition = Counter(failure.partition_name for failure, _ in faults)
    of_node = Counter((failure.partition_name, node) for failure, node in faults)

    for failure, node in faults:
        usage, partition, user = records.nodes[node], failure.partition_name, failure.owner
        of_others = of_partition[partition] - of_node[partition, node]
        partition_rate = of_others / max(partition_seconds[partition] - usage.seconds, DAY)
        rate = max(rates.rate(node, usage, outliers.is_early(failure)), partition_rate)
        # A job can exhaust a node's memory or hang its driver, so most faults may be one user's doing.
        confounders = () if records.cause_of(failure).hardware_only else (user,)
        unit = _BEFORE_REPAIR + node if _is_fixed(records, failure, node) else node
        yield UnitFailure(failure.attempt_id, failure.onset, user, failure.family, (unit,), NAMED, rate, confounders)


def _is_fixed(records: ClusterRecords, fault: StoredFailure, node: str) -> bool:
    """Whether the part that failed has since been repaired or replaced."""
    cluster = records.cluster
    if fault.address is None and fault.uuid is None:
        if records.cause_of(fault).component == "network":  # the row does not say which port failed
            return fault.onset < records.repairs.last_of_any_part(cluster, node)
        return fault.onset < records.repairs.last(cluster, node)
    uuid = fault.uuid or records.slots.uuid_in(cluster, node, fault.address, fault.onset)
    is_repaired = fault.onset < records.repairs.last(cluster, node, fault.address, uuid)
    return is_repaired or records.slots.has_left(cluster, node, fault.address, uuid, fault.onset)


def _detection(
    records: ClusterRecords, outlier: Outlier, rate: float, causes: Mapping[int, str], too_few_users: bool = False
) -> Detection:
    expected = rate * records.nodes[outlier.units[0]].seconds
    nodes = tuple(sorted(outlier.units, key=natural_order))
    counts = Counter(sorted(causes[each.attempt] for each in outlier.counted))
    by_cause = ", ".join(f"{count} {cause}" for cause, count in counts.most_common())
    reason = f"{outlier.describe('failure', expected)} ({by_cause})"
    advice = "Drain it and run its diagnostics under load."
    if len(nodes) > 1:
        reason += f"; these {len(nodes):,} nodes ran those jobs together"
        advice = "Test them one by one, or split them between jobs."
    elif too_few_users:
        reason += "; too few users to rule out their programs"
        advice = "Run another user's job there, or these jobs elsewhere."
    name, decided = shorten(hostlist.fold(nodes), 200), len(nodes) == 1 and not too_few_users
    return outlier.detection(
        records.cluster, expected, decided=decided, kind="node", name=name, nodes=nodes, reason=reason, advice=advice
    )
