"""Records admissions in the store. Each round of a sweep records those that are new, running or just ended."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pydantic import TypeAdapter

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi, dig
from gpu_attribution.blueprint.schedulers.kueue.model import Admission
from gpu_attribution.blueprint.schedulers.kueue.snapshot import ClusterSnapshot
from gpu_attribution.blueprint.schedulers.kueue.tracking import is_settled, track
from gpu_attribution.blueprint.schedulers.kueue.workloads import KueueWorkload, WorkloadFinder, read_workload
from gpu_attribution.blueprint.store.admissions import AdmissionRow, Admissions
from gpu_attribution.blueprint.store.database import batched

BATCH_SIZE = 200

log = logging.getLogger(__name__)
_ADMISSION = TypeAdapter(Admission)


def record_admissions(api: KubernetesApi, store: Admissions, since: int) -> None:
    """Workloads that have not changed since `since` are skipped, unless they are running or not yet settled."""
    # This is read before the list. Otherwise, a Workload that another process records meanwhile would seem deleted.
    unsettled = store.unsettled(api.settings.namespaces)
    forbidden: set[str | None] = set()
    candidates, present = _list_workloads(api, since, set(unsettled), forbidden)
    versions = store.versions([each.uid for each in candidates])
    due: defaultdict[str, dict[str, KueueWorkload | None]] = defaultdict(dict)
    for workload in candidates:
        if workload.uid in unsettled or versions.get(workload.uid) != workload.version:
            due[workload.namespace][workload.uid] = workload
    for uid, namespace in unsettled.items():
        if uid not in present and namespace not in forbidden:
            due[namespace][uid] = None

    snapshot = ClusterSnapshot(api)
    for namespace, workloads in due.items():
        snapshot.enter_namespace(namespace, len(workloads))
        for uids in batched(list(workloads), BATCH_SIZE):
            recorded: defaultdict[str, list[AdmissionRow]] = defaultdict(list)
            for row in store.for_workloads(uids):
                recorded[row.workload_uid].append(row)
            rows = []
            for uid in uids:
                current = workloads[uid]
                try:
                    found = track(snapshot, current, from_rows(recorded[uid]), int(time.time()), asked=False)
                # a job's owner can write anything into it
                except (ValueError, TypeError, LookupError, AttributeError) as error:
                    log.warning("the Workload %s in %s could not be read: %r", uid, namespace, error)
                    continue
                rows += to_rows(found, current.version if current else "")
            store.save(rows)


def _list_workloads(
    api: KubernetesApi, since: int, unsettled: set[str], forbidden: set[str | None]
) -> tuple[list[KueueWorkload], set[str]]:
    """Returns the Workloads that may have changed, and the UIDs of all Workloads."""
    candidates, present = [], set()
    for resource in WorkloadFinder(api).every(forbidden):
        present.add(dig(resource, "metadata", "uid"))
        try:
            workload = read_workload(resource)
        except BackendError as error:
            log.warning("%s", error)  # one bad Workload must not stop the others
            continue
        finished = workload.true_condition("Finished")
        running = workload.true_condition("Admitted") and not finished
        changed = any(each.time >= since for each in workload.conditions.values())
        has_run = finished or workload.past_seconds is not None or workload.evictions
        if running or (changed and has_run) or workload.uid in unsettled:
            candidates.append(workload)
    return candidates, present


def to_rows(admissions: Sequence[Admission], version: str) -> list[AdmissionRow]:
    """The rows for the store. `version` is the Workload's resourceVersion, or empty if the Workload is gone."""
    return [
        AdmissionRow(
            workload_uid=each.workload_uid,
            started=each.start or -each.time,
            namespace=each.namespace,
            workload=each.workload,
            job=each.owner.name,
            job_uid=each.owner.uid,
            ended=each.end,
            seen=each.seen,
            version=version,
            settled=is_settled(each),
            body=zstd.compress(_ADMISSION.dump_json(each, exclude_defaults=True)),
        )
        for each in admissions
    ]


def from_rows(rows: Iterable[AdmissionRow]) -> list[Admission]:
    return sorted((_ADMISSION.validate_json(zstd.decompress(row.body)) for row in rows), key=lambda each: each.time)
