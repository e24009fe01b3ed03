"""Looks up what a job's GPUs and nodes did before it, as evidence for its diagnosis. The evidence names no user."""

import time
from collections.abc import Collection, Iterator, Sequence

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import DAY
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.fleet.suspects.incidents import find_incidents
from gpu_attribution.blueprint.fleet.suspects.program_faults import ProgramFaults
from gpu_attribution.blueprint.fleet.suspects.records import MAX_ROWS, GpuSlots, RepairTimes, gpu_key, load_records
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import reading, repairs
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent
from gpu_attribution.blueprint.store.history.rows import NODE
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.rules.correlation.bursts import BURST_SILENCE
from gpu_attribution.rules.loading.causes import find_cause
from gpu_attribution.rules.parsers.history import EarlierError, GpuRecord, HardwareHistory, NodeFailures, XidBaseRate

_HEADER = Header(source="history.json", kind="fact", first_line=None)
_MAX_GPUS = 16
_MAX_EVENTS_PER_GPU = 100
# With fewer failures in a cluster, no node can be an outlier.
_MIN_FAILURES = 4
_CACHE_SECONDS = 900


class HistoryLookup:
    def __init__(self, database: Database, config: Config, ruleset: Ruleset) -> None:
        self._database, self._config, self._ruleset = database, config, ruleset
        self._window_seconds = int(config.history.window.total_seconds())
        # By cluster and day: when the outliers were computed, and the outliers. A sweep asks for the same ones often.
        self._node_cache: dict[tuple[str, int], tuple[float, list[NodeFailures]]] = {}

    def suspects(self, cluster: str | None) -> frozenset[str]:
        """The nodes to avoid now. They decide only which spare is offered, never a verdict."""
        from gpu_attribution.blueprint.fleet.suspects.survey import find_nodes_to_avoid  # imports NumPy

        return find_nodes_to_avoid(self._database, self._config, cluster)

    def evidence_for(self, diagnosis: Diagnosis) -> EvidenceItem | None:
        """The history of the GPUs that reported errors, and of the nodes that may be at fault. None if it is empty."""
        workload = diagnosis.workload
        is_unexplained = find_cause(self._ruleset.causes, diagnosis.cause).may_be_node_fault
        wanted_nodes = workload.nodes if is_unexplained else diagnosis.responsible_nodes
        if workload.start is None or not (wanted_nodes or diagnosis.device_events):
            return None
        start, cluster = int(workload.start.timestamp()), workload.cluster or ""
        with self._database.reading() as connection:
            gpus = tuple(self._gpu_records(connection, diagnosis, cluster, start))
            nodes = self._node_records(connection, wanted_nodes, cluster, start) if wanted_nodes else ()
        if not (gpus or nodes):
            return None
        history = HardwareHistory(days=self._window_seconds // DAY, gpus=gpus, nodes=nodes)
        return EvidenceItem.of_text(_HEADER, history.as_text())

    def _gpu_records(
        self, connection: Connection, diagnosis: Diagnosis, cluster: str, start: int
    ) -> Iterator[GpuRecord]:
        events = sorted(diagnosis.device_events, key=lambda each: (not each.own, each.kind == "notice"))
        gpus = list(dict.fromkeys((each.node, each.gpu) for each in events if each.node and each.gpu))[:_MAX_GPUS]
        nodes, uuids = {node for node, _ in gpus}, {gpu.uuid for _, gpu in gpus if gpu.uuid}
        since = start - self._window_seconds
        earlier = reading.events_on(connection, since, start, cluster, nodes, uuids) if gpus else []
        if not earlier:
            return
        # A GPU may have been in another node before, where some of its events name only its slot.
        if former_nodes := {each.node for each in earlier} - nodes:
            nodes |= former_nodes
            earlier = reading.events_on(connection, since, start, cluster, nodes, uuids)
        slots = GpuSlots(reading.gpu_placements(connection, since, start, nodes))
        repair_times = RepairTimes(repairs.list_repairs(connection, since, start + 1))
        # The whole cluster is read only if this job and an earlier one both had an Xid that programs cause.
        compare = any(each.kind == "program" for each in events) and any(each.kind == "program" for each in earlier)
        faults = ProgramFaults((), slots, {})
        if compare:
            usage = reading.usage_in(connection, since, start, cluster, ())[cluster][NODE]
            faults = ProgramFaults(reading.events_in(connection, since, start, cluster, ["program"]), slots, usage)

        user = diagnosis.workload.user or diagnosis.workload.account
        for node, gpu in gpus:
            uuid = gpu.uuid or slots.uuid_in(cluster, node, gpu.pci_address)
            key = gpu_key(uuid, node, gpu.pci_address)
            of_gpu = [each for each in earlier if slots.key(each) == key]
            of_gpu = [each for each in of_gpu if not repair_times.is_repaired_since(each, key)][-_MAX_EVENTS_PER_GPU:]
            if not of_gpu:
                continue
            base_rates: tuple[XidBaseRate, ...] = ()
            if compare and user:
                names = sorted({each.name for each in of_gpu if each.kind == "program"})
                base_rates = tuple(faults.base_rate(name, key, node, gpu.pci_address, user) for name in names)
            errors = tuple(_anonymised(of_gpu, set(faults.against_gpu(key)), user))
            yield GpuRecord(node=node, pci_address=gpu.pci_address, uuid=uuid, events=errors, background=base_rates)

    def _node_records(
        self, connection: Connection, wanted: Collection[str], cluster: str, start: int
    ) -> tuple[NodeFailures, ...]:
        """The wanted nodes that were outliers at the start of the attempt's day, and have not been repaired since."""
        day, now = start - start % DAY, time.monotonic()
        # Other threads use the cache too, so it is replaced and never changed in place.
        cache = {key: each for key, each in self._node_cache.items() if now - each[0] < _CACHE_SECONDS}
        if (cluster, day) not in cache:
            cache[cluster, day] = now, list(self._outlier_nodes(connection, cluster, day))
            self._node_cache = cache
        found = [each for each in cache[cluster, day][1] if each.node in wanted]
        if not found:
            return ()
        repair_times = RepairTimes(repairs.list_repairs(connection, day, start + 1))
        return tuple(each for each in found if not repair_times.last_of_any_part(cluster, each.node))

    def _outlier_nodes(self, connection: Connection, cluster: str, until: int) -> Iterator[NodeFailures]:
        """Only failures that blamed no node are used, so that one verdict cannot become evidence for the next."""
        since = until - self._window_seconds
        if not reading.has_failures(connection, since, until, cluster, _MIN_FAILURES):
            return
        from gpu_attribution.blueprint.fleet.suspects import nodes  # imports NumPy

        since = reading.first_day(connection, since, until, cluster, MAX_ROWS)
        for records in load_records(connection, self._ruleset, since, until, cluster):
            incidents = find_incidents(records, {}, until - since)
            records = records.without({attempt for _, attempts in incidents for attempt in attempts})
            failures = nodes.unexplained_failures(records)
            rate = nodes.mean_failure_rate(records, failures)
            for outlier in nodes.find_node_outliers(records, failures):
                if len(outlier.units) == 1:
                    [node] = outlier.units
                    expected = round(rate * records.nodes[node].seconds, 3)
                    yield NodeFailures(node=node, failures=len(outlier.counted), users=outlier.users, expected=expected)


def _anonymised(
    events: Sequence[StoredDeviceEvent], against_gpu: set[StoredDeviceEvent], own_user: str | None
) -> Iterator[EarlierError]:
    """Replaces each user's name by a number, which is 0 for the job's own user."""
    user_numbers = {own_user: 0}
    last_time: dict[str, int] = {}
    for event in events:
        # Every job on a shared node finds the same line.
        is_repeat = event.time - last_time.get(event.name, -BURST_SILENCE) <= BURST_SILENCE
        last_time[event.name] = event.time
        user = user_numbers.setdefault(event.user_name, len(user_numbers)) if event in against_gpu else None
        if user is not None or not is_repeat:
            yield EarlierError(name=event.name, time=event.time, count=event.repeats, unit=event.unit, user=user)
