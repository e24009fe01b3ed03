"""Makes the history that a diagnosis is held against: what came before the attempt, with no one's name in it."""

import time
from collections.abc import Iterator, Sequence

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.fleet.suspects import records
from gpu_attribution.blueprint.fleet.suspects.identity import GpuSlots, RepairTimes
from gpu_attribution.blueprint.fleet.suspects.program_faults import ProgramFaults, share_of, total_of
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import reading, repairs
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent, Usage
from gpu_attribution.blueprint.store.history.rows import NODE
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.rules.correlation.bursts import BURST_SILENCE
from gpu_attribution.rules.findings.history.earlier_errors import UNEXPLAINED
from gpu_attribution.rules.parsers.history import EarlierError, GpuRecord, HardwareHistory, NodeFailures

_HEADER = Header(source="history.json", kind="fact", first_line=None)
_MOST_GPUS, _MOST_EVENTS = 16, 100
_FEWEST_FAILURES = 4
_FRESH_SECONDS = 900


class HistoryLookup:
    def __init__(self, database: Database, config: Config, ruleset: Ruleset) -> None:
        self._database, self._config, self._ruleset = database, config, ruleset
        self._seconds = int(config.history.window.total_seconds())
        # By cluster and day: when it was worked out, and the nodes. A sweep asks for the same few again and again.
        self._standing_out: dict[tuple[str, int], tuple[float, list[NodeFailures]]] = {}

    def suspects(self, cluster: str | None) -> frozenset[str]:
        """As of now. They decide only which spare is named, never a verdict."""
        from gpu_attribution.blueprint.fleet.suspects.survey import find_nodes_to_avoid

        return find_nodes_to_avoid(self._database, self._config, cluster)

    def piece_for(self, diagnosis: Diagnosis) -> EvidenceItem | None:
        """For the GPUs that reported anything in it, and for its nodes if they may be at fault. None if it is empty."""
        workload = diagnosis.workload
        about_nodes = diagnosis.cause in UNEXPLAINED or diagnosis.responsible_nodes
        if workload.start is None or not (about_nodes or diagnosis.device_events):
            return None
        start, cluster = int(workload.start.timestamp()), workload.cluster or ""
        with self._database.reading() as connection:
            gpus = tuple(self._gpus(connection, diagnosis, cluster, start))
            wanted = workload.nodes if diagnosis.cause in UNEXPLAINED else diagnosis.responsible_nodes
            nodes = [each for each in self._nodes(connection, cluster, start) if each.node in wanted] if wanted else []
            mended = RepairTimes(repairs.list_repairs(connection, start - start % DAY, start + 1) if nodes else ())
        nodes = [each for each in nodes if not mended.last_of_any_part(cluster, each.node)]
        history = HardwareHistory(days=self._seconds // DAY, gpus=gpus, nodes=tuple(nodes))
        return EvidenceItem.of_text(_HEADER, history.as_text()) if gpus or nodes else None

    def _gpus(self, connection: Connection, diagnosis: Diagnosis, cluster: str, start: int) -> Iterator[GpuRecord]:
        events = sorted(diagnosis.device_events, key=lambda each: (not each.own, each.kind == "notice"))
        gpus = list(dict.fromkeys((each.node, each.gpu) for each in events if each.node and each.gpu))[:_MOST_GPUS]
        nodes, uuids, since = {n for n, _ in gpus}, {gpu.uuid for _, gpu in gpus if gpu.uuid}, start - self._seconds
        if not (earlier := reading.events_on(connection, since, start, cluster, nodes, uuids) if gpus else []):
            return
        elsewhere = {each.node for each in earlier} - nodes  # where one of the GPUs was before
        earlier = (
            reading.events_on(connection, since, start, cluster, nodes | elsewhere, uuids) if elsewhere else earlier
        )
        slots = GpuSlots(reading.gpu_placements(connection, since, start, nodes | elsewhere))
        mended = RepairTimes(repairs.list_repairs(connection, since, start + 1))
        programs = any(each.kind == "program" for each in events) and any(each.kind == "program" for each in earlier)
        faults = ProgramFaults(
            reading.events_in(connection, since, start, cluster, ["program"]) if programs else (), slots
        )
        uses = reading.usage_in(connection, since, start, cluster, ())[cluster][NODE] if programs else {}
        user = diagnosis.workload.user or diagnosis.workload.account
        for node, gpu in gpus:
            uuid = gpu.uuid or slots.uuid_in(cluster, node, gpu.pci_address)
            key = uuid or f"{node} {gpu.pci_address}"
            own = [each for each in earlier if slots.key(each) == key and not mended.voids(each, key)][-_MOST_EVENTS:]
            share = share_of(uses.get(node, Usage()), total_of(uses))
            names = sorted({each.name for each in own if each.kind == "program"}) if programs and user else ()
            if own:
                yield GpuRecord(
                    node=node,
                    pci_address=gpu.pci_address,
                    uuid=uuid,
                    events=tuple(_without_names(own, set(faults.telling(key)), user)),
                    background=tuple(
                        faults.background(name, key, gpu.pci_address, share, user or "") for name in names
                    ),
                )

    def _nodes(self, connection: Connection, cluster: str, start: int) -> list[NodeFailures]:
        """As of the start of the attempt's day, and only from failures for which no node was blamed."""
        day, now = start - start % DAY, time.monotonic()
        fresh = {key: each for key, each in self._standing_out.copy().items() if now - each[0] < _FRESH_SECONDS}
        if (cluster, day) not in fresh:
            fresh[cluster, day] = now, list(_standing_out(connection, cluster, day - self._seconds, day))
            self._standing_out = fresh
        return fresh[cluster, day][1]


def _without_names(
    events: Sequence[StoredDeviceEvent], telling: set[StoredDeviceEvent], user: str | None
) -> Iterator[EarlierError]:
    numbers, last = {user: 0}, dict[str, int]()
    for event in events:
        # Each job on a shared node finds the same line.
        if event in telling or event.time - last.get(event.name, -BURST_SILENCE) > BURST_SILENCE:
            number = numbers.setdefault(event.user_name, len(numbers)) if event in telling else None
            yield EarlierError(name=event.name, time=event.time, count=event.repeats, unit=event.unit, user=number)
        last[event.name] = event.time


def _standing_out(connection: Connection, cluster: str, since: int, until: int) -> Iterator[NodeFailures]:
    if not reading.has_failures(connection, since, until, cluster, _FEWEST_FAILURES):
        return
    from gpu_attribution.blueprint.fleet.suspects import incidents, nodes, wording  # these import NumPy

    since = reading.first_day(connection, since, until, cluster, records.MAX_ROWS)
    for whole in records.load_records(connection, since, until, cluster):
        own = whole.without({each for _, ids in incidents.incidents_in(whole, {}, until - since) for each in ids})
        signs = nodes.unnamed_signs(own)
        for found in nodes.standing_out(own, signs):
            if len(found.units) == 1:
                expected = nodes.usual_rate(own, signs) * own.nodes[found.units[0]].seconds
                users = wording.users_in(found.counted)
                yield NodeFailures(
                    node=found.units[0], failures=len(found.counted), users=users, expected=round(expected, 3)
                )
