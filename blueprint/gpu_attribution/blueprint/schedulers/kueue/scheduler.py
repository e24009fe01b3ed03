"""The Kueue scheduler. It finds jobs from what the cluster shows now and from the admissions that it has recorded."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property

from pydantic import TypeAdapter

from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError
from gpu_attribution.blueprint.core.errors import StoreError, UnknownJob
from gpu_attribution.blueprint.core.settings.backends import NAMESPACE, KueueSettings
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi, KubernetesError, dig, is_forbidden
from gpu_attribution.blueprint.schedulers.kueue.attempts import to_attempt
from gpu_attribution.blueprint.schedulers.kueue.model import Admission
from gpu_attribution.blueprint.schedulers.kueue.snapshot import ClusterSnapshot
from gpu_attribution.blueprint.schedulers.kueue.tracking import is_settled, track
from gpu_attribution.blueprint.schedulers.kueue.workloads import OWNER_KINDS, KueueWorkload, WorkloadFinder
from gpu_attribution.blueprint.store.admissions import AdmissionRow, Admissions
from gpu_attribution.blueprint.store.database import Database, batched
from gpu_attribution.engine import Workload
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import listed, shorten

log = logging.getLogger(__name__)

_BATCH_SIZE = 200
_ADMISSION = TypeAdapter(Admission)
# The pattern is strict, because both parts go into paths and selectors.
_JOB_ID = re.compile(rf"(?P<namespace>{NAMESPACE})/(?P<name>[a-z0-9](?:[a-z0-9.-]{{0,251}}[a-z0-9])?)")
_FRESH_SECONDS = 60
_GRANT = "Bind the ClusterRole in deploy/kubernetes/rbac.yaml to this user."
# Kubernetes checks the role before it looks up a name, so any name shows whether a kind may be read.
_PROBE_NAME = "attribution-check"


class Kueue:
    def __init__(self, settings: KueueSettings, database_url: str) -> None:
        self.api, self._settings, self._database_url = KubernetesApi(settings), settings, database_url
        # The period that the latest round recorded.
        self._recorded_period = (0.0, 0.0)

    @cached_property
    def _store(self) -> Admissions:
        return Admissions(Database(self._database_url), self.api.cluster)

    def attempts(self, job_id: str, cluster: str | None) -> Sequence[Attempt]:
        namespace, name = self._parse_id(job_id, cluster)
        workloads = WorkloadFinder(self.api)
        named = workloads.by_name(namespace, name)
        live = [named] if named else _require_one_job(job_id, workloads.by_owner(namespace, name))
        rows, problem = self._load_rows(namespace, name, live)
        if not (live or rows):
            live = _require_one_job(job_id, workloads.by_owner_reference(namespace, name))
            rows, problem = self._load_rows(namespace, name, live)
        current: dict[str, KueueWorkload | None] = {each.uid: each for each in live}
        for row in rows:
            if row.workload_uid not in current:
                same_name = workloads.by_name(namespace, row.workload)
                current[row.workload_uid] = same_name if same_name and same_name.uid == row.workload_uid else None

        snapshot, found = ClusterSnapshot(self.api), []
        snapshot.enter_namespace(namespace, 1)
        for uid, workload in current.items():
            recorded = _from_rows(row for row in rows if row.workload_uid == uid)
            tracked = track(snapshot, workload, recorded, int(time.time()), asked=True)
            if not problem:  # without the stored rows, this look would overwrite what earlier ones saw
                try:
                    self._store.save([_to_row(each, workload) for each in tracked])
                except StoreError as error:
                    log.warning("the job's placement is not recorded: %s", error)
            found += tracked
        if not found and live:
            waiting = live[-1]
            found = [Admission(namespace, waiting.name, waiting.uid, waiting.owner, None, queue=waiting.queue)]
        if problem:
            for admission in found:
                admission.gaps[f"what was recorded of it could not be used: {problem}"] = True
        found.sort(key=lambda admission: admission.time)
        return [self._attempt(found, index) for index in range(len(found))]

    def ended(self, since: datetime, until: datetime, wanted: Callable[[Workload], bool]) -> Iterator[Attempt]:
        """Also records the running jobs. A sweep asks for several periods, which share one round of recording."""
        first, last = int(since.timestamp()), int(until.timestamp())
        if not (self._recorded_period[0] <= first and last <= self._recorded_period[1] + 1):
            began = time.time()
            _record_admissions(self.api, self._store, first)
            self._recorded_period = (first, began)
        ended = self._store.ended(first, last, self._settings.namespaces)
        yield from self._attempts_of([row for row in ended if wanted(_identity(row, self.api.cluster))])

    def running(self, wanted: Callable[[Workload], bool]) -> Iterator[Attempt]:
        """Uses the sweep's latest round of recording, if that is fresh."""
        if time.time() - self._recorded_period[1] > _FRESH_SECONDS:
            _record_admissions(self.api, self._store, int(time.time()))
        rows = self._store.running(self._settings.namespaces)
        yield from self._attempts_of([row for row in rows if wanted(self._attempt(_from_rows([row]), 0).workload)])

    def _attempts_of(self, chosen: Sequence[AdmissionRow]) -> Iterator[Attempt]:
        needed: defaultdict[str, set[tuple[str, int]]] = defaultdict(set)
        for row in chosen:
            needed[row.job_uid].add((row.workload_uid, row.started))
        for job_uids in batched(list(needed), _BATCH_SIZE):
            for job_uid, rows in group_by(self._store.for_jobs(job_uids), lambda row: row.job_uid).items():
                found = _from_rows(rows)
                for index, each in enumerate(found):
                    if (each.workload_uid, each.start or -each.time) in needed[job_uid]:
                        yield self._attempt(found, index)

    def _attempt(self, admissions: Sequence[Admission], index: int) -> Attempt:
        return to_attempt(admissions, index, self.api.cluster, ask_kubelets=self._settings.pod_logs)

    def _parse_id(self, job_id: str, cluster: str | None) -> tuple[str, str]:
        if not (match := _JOB_ID.fullmatch(job_id)):
            raise UnknownJob(f"{shorten(job_id, 80)!r} is not a Kueue job's namespace/name, such as ml/train")
        if self._settings.namespaces and match["namespace"] not in self._settings.namespaces:
            raise UnknownJob(f"{match['namespace']} is not among kueue.namespaces: {listed(self._settings.namespaces)}")
        if cluster and cluster != self.api.cluster:
            raise UnknownJob(f"no cluster {shorten(cluster, 80)!r}, but {self.api.cluster}")
        return match["namespace"], match["name"]

    def _load_rows(
        self, namespace: str, name: str, live: Sequence[KueueWorkload]
    ) -> tuple[list[AdmissionRow], str | None]:
        """The stored rows of the live job, or else of the last job of that name; and any problem with the store."""
        try:
            job_uid = live[0].owner.uid if live else self._store.latest_job(namespace, name)
            return self._store.for_jobs([job_uid]) if job_uid else [], None
        except StoreError as error:
            log.warning("%s", error)
            return [], "the database does not answer"  # the error itself holds the database's address


def _require_one_job(job_id: str, workloads: list[KueueWorkload]) -> list[KueueWorkload]:
    if len({each.owner.uid for each in workloads}) > 1:
        choices = sorted(f"{each.namespace}/{each.name} ({each.owner.kind})" for each in workloads)
        raise WrongCall(f"several jobs are named {job_id}; name the Workload of one: {listed(choices, 20)}")
    return workloads


def _identity(row: AdmissionRow, cluster: str) -> Workload:
    start, end = (datetime.fromtimestamp(time, UTC) if time and time > 0 else None for time in (row.started, row.ended))
    return Workload(id=f"{row.namespace}/{row.job}", cluster=cluster, start=start, end=end)


def _record_admissions(api: KubernetesApi, store: Admissions, since: int) -> None:
    """Records the admissions that are new, running, not yet settled, or changed since `since`."""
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
        for uids in batched(list(workloads), _BATCH_SIZE):
            recorded = group_by(store.for_workloads(uids), lambda row: row.workload_uid)
            rows = []
            for uid in uids:
                current = workloads[uid]
                try:
                    found = track(snapshot, current, _from_rows(recorded.get(uid, ())), int(time.time()), asked=False)
                # a job's owner can write anything into it
                except (ValueError, TypeError, LookupError, AttributeError) as error:
                    log.warning("the Workload %s in %s could not be read: %r", uid, namespace, error)
                    continue
                rows += [_to_row(each, current) for each in found]
            store.save(rows)


def _list_workloads(
    api: KubernetesApi, since: int, unsettled: set[str], forbidden: set[str | None]
) -> tuple[list[KueueWorkload], set[str]]:
    """Returns the Workloads that may have changed, and the UIDs of all Workloads."""
    candidates, present = [], set()
    for resource in WorkloadFinder(api).every(forbidden):
        present.add(dig(resource, "metadata", "uid"))
        try:
            workload = KueueWorkload.read(resource)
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


def _to_row(admission: Admission, workload: KueueWorkload | None) -> AdmissionRow:
    return AdmissionRow(
        workload_uid=admission.workload_uid,
        started=admission.start or -admission.time,
        namespace=admission.namespace,
        workload=admission.workload,
        job=admission.owner.name,
        job_uid=admission.owner.uid,
        ended=admission.end,
        seen=admission.seen,
        version=workload.version if workload else "",
        settled=is_settled(admission),
        body=zstd.compress(_ADMISSION.dump_json(admission, exclude_defaults=True)),
    )


def _from_rows(rows: Iterable[AdmissionRow]) -> list[Admission]:
    return sorted((_ADMISSION.validate_json(zstd.decompress(row.body)) for row in rows), key=lambda each: each.time)


def check_kueue(api: KubernetesApi) -> Iterator[Check]:
    """What `attribution check` asks of Kubernetes: whether Kueue answers, and what this user may not read."""
    settings = api.settings
    try:
        workloads = WorkloadFinder(api)
        for namespace in settings.namespaces or (None,):
            api.get(workloads.path(namespace), limit=1)
    except BackendError as error:
        fix = "Check kueue.kubeconfig and kueue.context."
        if is_forbidden(error):
            fix = f"{_GRANT} Or set kueue.namespaces."
        yield Check("kueue", "failed", str(error), fix)
        return
    scope = listed(settings.namespaces, 8) or "all namespaces"
    yield Check("kueue", "ok", f"{workloads.version} at {api.address}, as the cluster {api.cluster}, in {scope}")

    probes = [("nodes", "/api/v1/nodes"), ("events of nodes", "/api/v1/events")]
    for namespace in settings.namespaces or ("default",):
        base = f"/api/v1/namespaces/{namespace}"
        probes += [("pods", f"{base}/pods"), ("events", f"{base}/events")]
        if settings.pod_logs:
            probes.append(("pods/log", f"{base}/pods/{_PROBE_NAME}/log"))
        probes += [(kind.plural, kind.path(namespace, _PROBE_NAME)) for kind in OWNER_KINDS.values()]
    if hidden := list(dict.fromkeys(what for what, path in probes if _is_denied(api, path))):
        summary = f"may not read {listed(hidden, 20)}"
        yield Check("kueue access", "failed" if "pods" in hidden else "warning", summary, _GRANT)
    else:
        yield Check("kueue access", "ok", "may read pods, Events, nodes and every kind of job")


def _is_denied(api: KubernetesApi, path: str) -> bool:
    try:
        api.get(path, limit=1)
    except KubernetesError as error:
        return is_forbidden(error)
    return False
