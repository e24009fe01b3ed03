"""A sweep's round: records every admission that is new, running or only just over."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pydantic import TypeAdapter

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi
from gpu_attribution.blueprint.schedulers.kueue.model import Admission
from gpu_attribution.blueprint.schedulers.kueue.objects import dig
from gpu_attribution.blueprint.schedulers.kueue.snapshot import ClusterSnapshot
from gpu_attribution.blueprint.schedulers.kueue.tracking import is_settled, track
from gpu_attribution.blueprint.schedulers.kueue.workloads import KueueWorkload, WorkloadFinder, read_workload
from gpu_attribution.blueprint.store.admissions import AdmissionRow, Admissions

_BATCH = 200

log = logging.getLogger(__name__)


def record(api: KubernetesApi, store: Admissions, since: int) -> None:
    """Workloads that have been idle from before `since` are left out."""
    # Before the list: what another process records meanwhile would look as if its Workload had gone.
    unsettled = store.unsettled(api.settings.namespaces)
    refused: set[str | None] = set()
    listed, present = _listed(api, since, set(unsettled), refused)
    versions = store.versions([each.uid for each in listed])
    due: defaultdict[str, dict[str, KueueWorkload | None]] = defaultdict(dict)
    for workload in listed:
        if workload.uid in unsettled or versions.get(workload.uid) != workload.version:
            due[workload.namespace][workload.uid] = workload
    for uid, namespace in unsettled.items():
        if uid not in present and namespace not in refused:
            due[namespace][uid] = None

    survey = ClusterSnapshot(api)
    for namespace, workloads in due.items():
        survey.enter(namespace, len(workloads))
        for uids in batches(list(workloads)):
            recorded: defaultdict[str, list[AdmissionRow]] = defaultdict(list)
            for row in store.for_workloads(uids):
                recorded[row.workload_uid].append(row)
            rows = []
            for uid in uids:
                current = workloads[uid]
                try:
                    found = track(survey, current, from_rows(recorded[uid]), int(time.time()), asked=False)
                except (ValueError, TypeError, LookupError, AttributeError) as error:  # its owner may write anything
                    log.warning("the Workload %s in %s could not be read: %r", uid, namespace, error)
                    continue
                rows += as_rows(found, current.version if current else "")
            store.save(rows)


def batches(items: Sequence[str]) -> Iterator[Sequence[str]]:
    return (items[first : first + _BATCH] for first in range(0, len(items), _BATCH))


def _listed(
    api: KubernetesApi, since: int, unsettled: set[str], refused: set[str | None]
) -> tuple[list[KueueWorkload], set[str]]:
    """Those that may have news, and the UIDs of all."""
    listed, present = [], set()
    for thing in WorkloadFinder(api).every(refused):
        present.add(dig(thing, "metadata", "uid"))
        try:
            workload = read_workload(thing)
        except BackendError as error:
            log.warning("%s", error)  # one must not hold up all the others
            continue
        finished = workload.holding("Finished")
        running = workload.holding("Admitted") and not finished
        changed = any(each.time >= since for each in workload.conditions.values())
        has_run = finished or workload.past_seconds is not None or workload.evictions
        if running or (changed and has_run) or workload.uid in unsettled:
            listed.append(workload)
    return listed, present


_ADMISSION = TypeAdapter(Admission)


def as_rows(admissions: Sequence[Admission], version: str) -> list[AdmissionRow]:
    """`version` is the Workload's resourceVersion; empty if it is gone."""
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
