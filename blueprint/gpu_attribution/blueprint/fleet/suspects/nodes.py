"""Nodes that fail more than their exposure explains: by faults that name them, and by failures that name no node."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gpu_attribution.blueprint.core.durations import DAY, HOUR
from gpu_attribution.blueprint.fleet.suspects import wording
from gpu_attribution.blueprint.fleet.suspects.model import Detection, Suspect
from gpu_attribution.blueprint.fleet.suspects.outliers import (
    EARLY,
    FIRST_MINUTES,
    LATE,
    NAMED,
    Outlier,
    UnitFailure,
    find_outliers,
)
from gpu_attribution.blueprint.fleet.suspects.rates import PeerRates, exposure_of
from gpu_attribution.blueprint.fleet.suspects.records import ClusterRecords
from gpu_attribution.blueprint.store.history.reading import StoredFailure, Usage
from gpu_attribution.blueprint.store.history.rows import PARTITION, USER, group_names
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.wording import natural_order, shorten
from gpu_attribution.rules.findings.history.earlier_errors import UNEXPLAINED

# No program brings these about. Any other fault may be one user's doing: a job can exhaust a node, or wedge a driver.
_HARDWARE_ALONE = (
    "gpu.memory",
    "gpu.off_bus",
    "gpu.thermal",
    "gpu.power",
    "host.memory",
    "host.pcie",
    "nvlink.",
    "network.",
)
_FEW_FAILURES = 60
_FORMER = "former "


def suspect_nodes_in(records: ClusterRecords) -> Iterator[Detection]:
    named, unnamed = named_signs(records), unnamed_signs(records)
    usual = usual_rate(records, [*named, *unnamed])
    causes = {each.attempt_id: each.cause for each in records.failures}
    listed: set[str] = set()
    for found in standing_out(records, [*named, *unnamed]):
        listed.update(found.units)
        yield _found(records, found, usual, causes)
    uncapped = [sign._replace(sources=()) for sign in named if sign.units[0] not in listed]
    for found in standing_out(records, uncapped):
        yield _found(records, found, usual, causes, one_user=True)


def standing_out(records: ClusterRecords, signs: Sequence[UnitFailure]) -> Iterator[Outlier]:
    """A node as it was before its repair still competes for its failures, or its neighbours would inherit them."""
    uses = {**records.nodes, **{_FORMER + node: use for node, use in records.before_repairs.items()}}
    for found in find_outliers(signs, {unit: exposure_of(use) for unit, use in uses.items()}, len(records.nodes)):
        if not any(unit.startswith(_FORMER) for unit in found.units):
            yield found


def usual_rate(records: ClusterRecords, signs: Sequence[UnitFailure]) -> float:
    """How many signs a node has for each second of its jobs."""
    return sum(len(sign.units) for sign in signs) / max(sum(use.seconds for use in records.nodes.values()), DAY)


def named_signs(records: ClusterRecords) -> list[UnitFailure]:
    faults = [
        (each, node)
        for each in records.failures
        if each.blamed
        for node in each.blamed.split(",")
        if node in records.nodes
    ]
    rates = PeerRates((((node,), _is_early(each)) for each, node in faults), records.nodes)
    # A partition of newer hardware may fail far more often than the rest.
    seconds: Counter[str] = Counter()
    for name, use in records.uses[PARTITION].items():
        seconds[name.partition(":")[2]] += int(use.node_seconds)
    in_partition = Counter(each.partition_name for each, _ in faults)
    of_node = Counter((each.partition_name, node) for each, node in faults)
    signs = []
    for each, node in faults:
        use, partition = records.nodes[node], each.partition_name
        beside = (in_partition[partition] - of_node[partition, node]) / max(seconds[partition] - use.seconds, DAY)
        rate = max(rates.rate(node, use, _is_early(each)), beside)
        user = _user(each)
        sources = () if each.cause.startswith(_HARDWARE_ALONE) else (user,)
        unit = _FORMER + node if _is_void(records, each, node) else node
        signs.append(UnitFailure(each.attempt_id, each.onset, user, each.family, (unit,), NAMED, rate, sources))
    return signs


def unnamed_signs(records: ClusterRecords) -> list[UnitFailure]:
    """A job is held to fail as often as its user's, account's or partition's jobs do, whichever is the most."""
    failures = [each for each in records.failures if not each.blamed and each.cause in UNEXPLAINED]
    keys = [(e.user_name, e.account, e.partition_name, e.nodes.count(",") + 1, _is_early(e)) for e in failures]
    groups = {key: list(group_names(*key[:4]).items()) for key in set(keys)}
    members: defaultdict[tuple[tuple[str, str], bool], list[StoredFailure]] = defaultdict(list)
    for each, key in zip(failures, keys, strict=True):
        for group in groups[key]:
            members[group, key[4]].append(each)
    of_group = {key: _rate_of_group(records, *key, own) for key, own in members.items()}
    rates = {key: max(of_group[group, key[4]] for group in own) for key, own in groups.items()}
    signs, repaired = [], records.repairs.in_cluster(records.cluster)
    for each, key in zip(failures, keys, strict=True):
        nodes, user = each.nodes.split(","), _user(each)
        if not repaired.keys().isdisjoint(nodes):
            nodes = [_FORMER + node if each.onset < repaired.get(node, 0) else node for node in nodes]
        kind = EARLY if key[4] else LATE
        signs.append(UnitFailure(each.attempt_id, each.onset, user, each.family, nodes, kind, rates[key], (user,)))
    return signs


def _rate_of_group(
    records: ClusterRecords, group: tuple[str, str], early: bool, failures: Sequence[StoredFailure]
) -> float:
    """For each job, or for each second."""
    use = records.uses[group[0]].get(group[1], Usage())
    work, least = (use.jobs, 1) if early else (use.seconds, HOUR)
    # One failure says little of a user, who may have run only a few jobs.
    rate = (len(failures) - (group[0] != PARTITION)) / max(work, least)
    if group[0] == USER or len(failures) > _FEW_FAILURES:
        return rate
    # Where failures are few, one node's would excuse themselves. All its work may have been in this group.
    [(node, most)] = Counter(node for each in failures for node in each.nodes.split(",")).most_common(1)
    own = records.nodes.get(node, Usage())
    rest = work - (own.jobs if early else own.seconds)
    return min(rate, (len(failures) - most + 1) / rest) if rest >= least else rate


def _user(failure: StoredFailure) -> str:
    return failure.user_name or failure.account


def _is_early(failure: StoredFailure) -> bool:
    return failure.onset - failure.started < FIRST_MINUTES


def _is_void(records: ClusterRecords, fault: StoredFailure, node: str) -> bool:
    if fault.address is None and fault.uuid is None:
        mended = records.repairs.last_of_any_part if fault.cause.startswith("network.") else records.repairs.last
        return fault.onset < mended(records.cluster, node)
    uuid = fault.uuid or records.slots.uuid_in(records.cluster, node, fault.address, fault.onset)
    if fault.onset < records.repairs.last(records.cluster, node, fault.address, uuid):
        return True
    return records.slots.has_left(records.cluster, node, fault.address, uuid, fault.onset)


def _found(
    records: ClusterRecords, found: Outlier, usual: float, causes: dict[int, str], one_user: bool = False
) -> Detection:
    expected = usual * records.nodes[found.units[0]].seconds
    nodes = tuple(sorted(found.units, key=natural_order))
    counts = Counter(causes[sign.attempt] for sign in found.counted)
    kinds = ", ".join(f"{count} {cause}" for cause, count in sorted(counts.items(), key=lambda e: (-e[1], e[0])))
    reason = f"{wording.against_peers(found, 'failure', expected)} ({kinds})"
    advice = "Drain it and run its diagnostics under load."
    if len(nodes) > 1:
        reason += f"; these {len(nodes):,} nodes ran those jobs together"
        advice = "Test them one by one, or split them between jobs."
    elif one_user:
        reason += "; too few users to rule out their programs"
        advice = "Run another user's job there, or these jobs elsewhere."
    suspect = Suspect(
        kind="node",
        cluster=records.cluster or None,
        name=shorten(hostlist.fold(nodes), 200),
        nodes=nodes,
        reason=reason,
        advice=advice,
        **wording.figures(found, expected),
    )
    return Detection(suspect, wording.attempts_of(found), len(nodes) == 1 and not one_user)
