"""The Kueue scheduler. It finds jobs from what the cluster shows now and from what was recorded of them."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property

from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.errors import StoreError, UnknownJob
from gpu_attribution.blueprint.core.settings.backends import NAMESPACE, KueueSettings
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi
from gpu_attribution.blueprint.schedulers.kueue.attempts import to_attempt
from gpu_attribution.blueprint.schedulers.kueue.model import Admission
from gpu_attribution.blueprint.schedulers.kueue.recorder import BATCH_SIZE, from_rows, log, record_admissions, to_rows
from gpu_attribution.blueprint.schedulers.kueue.snapshot import ClusterSnapshot
from gpu_attribution.blueprint.schedulers.kueue.tracking import track
from gpu_attribution.blueprint.schedulers.kueue.workloads import KueueWorkload, WorkloadFinder
from gpu_attribution.blueprint.store.admissions import AdmissionRow, Admissions
from gpu_attribution.blueprint.store.database import Database, batched
from gpu_attribution.engine import Workload
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import listed, shorten

# The pattern is strict, because both parts go into paths and selectors.
_JOB_ID = re.compile(rf"(?P<namespace>{NAMESPACE})/(?P<name>[a-z0-9](?:[a-z0-9.-]{{0,251}}[a-z0-9])?)")
_FRESH_SECONDS = 60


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
        live = _require_one_job(job_id, self._find_live(workloads, namespace, name))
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
            recorded = from_rows(row for row in rows if row.workload_uid == uid)
            tracked = track(snapshot, workload, recorded, int(time.time()), asked=True)
            if not problem:  # without the stored rows, this look would overwrite what earlier ones saw
                self._save(to_rows(tracked, workload.version if workload else ""))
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
            record_admissions(self.api, self._store, first)
            self._recorded_period = (first, began)
        ended = self._store.ended(first, last, self._settings.namespaces)
        yield from self._attempts_of([row for row in ended if wanted(_identity(row, self.api.cluster))])

    def running(self, wanted: Callable[[Workload], bool]) -> Iterator[Attempt]:
        """Uses the sweep's latest round of recording, if that is fresh."""
        if time.time() - self._recorded_period[1] > _FRESH_SECONDS:
            record_admissions(self.api, self._store, int(time.time()))
        rows = self._store.running(self._settings.namespaces)
        yield from self._attempts_of([row for row in rows if wanted(self._attempt(from_rows([row]), 0).workload)])

    def _attempts_of(self, chosen: Sequence[AdmissionRow]) -> Iterator[Attempt]:
        needed: defaultdict[str, set[tuple[str, int]]] = defaultdict(set)
        for row in chosen:
            needed[row.job_uid].add((row.workload_uid, row.started))
        for job_uids in batched(list(needed), BATCH_SIZE):
            by_job: defaultdict[str, list[AdmissionRow]] = defaultdict(list)
            for row in self._store.for_jobs(job_uids):
                by_job[row.job_uid].append(row)
            for job_uid, rows in by_job.items():
                found = from_rows(rows)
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

    def _find_live(self, workloads: WorkloadFinder, namespace: str, name: str) -> list[KueueWorkload]:
        workload = workloads.by_name(namespace, name)
        return [workload] if workload else workloads.by_owner(namespace, name)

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

    def _save(self, rows: Sequence[AdmissionRow]) -> None:
        try:
            self._store.save(rows)
        except StoreError as error:
            log.warning("the job's placement is not recorded: %s", error)


def _require_one_job(job_id: str, workloads: list[KueueWorkload]) -> list[KueueWorkload]:
    if len({each.owner.uid for each in workloads}) > 1:
        choices = sorted(f"{each.namespace}/{each.name} ({each.owner.kind})" for each in workloads)
        raise WrongCall(f"several jobs are named {job_id}; name the Workload of one: {listed(choices, 20)}")
    return workloads


def _identity(row: AdmissionRow, cluster: str) -> Workload:
    start, end = (datetime.fromtimestamp(time, UTC) if time and time > 0 else None for time in (row.started, row.ended))
    return Workload(id=f"{row.namespace}/{row.job}", cluster=cluster, start=start, end=end)
