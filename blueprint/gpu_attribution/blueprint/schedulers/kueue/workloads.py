"""Finds and reads Workloads, in either version of Kueue's API, and selects the pods of the jobs that own them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.kueue import api as kube
from gpu_attribution.blueprint.schedulers.kueue.api import KubeObject, KubernetesApi, clean_word, dig
from gpu_attribution.blueprint.schedulers.kueue.model import Ending, Owner, StatusNote
from gpu_attribution.engine.text.wording import listed

POD_GROUP = "PodGroup"
JOB_NAME = "batch.kubernetes.io/job-name"
JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"
GROUP_NAME = "kueue.x-k8s.io/pod-group-name"
RAY_CLUSTER = "ray.io/cluster"
# This is a field selector. The others are labels.
POD_NAME = "metadata.name"
_MAX_LABEL_LENGTH = 63
_HOSTNAME = "kubernetes.io/hostname"
_API_GROUP = "kueue.x-k8s.io"
_VERSIONS = ("v1beta2", "v1beta1")
log = logging.getLogger(__name__)


class _Kind(NamedTuple):
    api: str
    plural: str

    def path(self, namespace: str, name: str) -> str:
        return f"{self.api}/namespaces/{namespace}/{self.plural}/{name}"


class Selector(NamedTuple):
    key: str
    value: str


OWNER_KINDS = {
    "Job": _Kind("/apis/batch/v1", "jobs"),
    "JobSet": _Kind("/apis/jobset.x-k8s.io/v1alpha2", "jobsets"),
    "TrainJob": _Kind("/apis/trainer.kubeflow.org/v1alpha1", "trainjobs"),
    "PyTorchJob": _Kind("/apis/kubeflow.org/v1", "pytorchjobs"),
    "RayJob": _Kind("/apis/ray.io/v1", "rayjobs"),
    "Pod": _Kind("/api/v1", "pods"),
}

POD_KEYS = {
    "Job": JOB_NAME,
    "JobSet": JOBSET_NAME,
    "TrainJob": JOBSET_NAME,
    "PyTorchJob": "training.kubeflow.org/job-name",
    # The Job that submits a RayJob has the same name, and prints the driver's output.
    "RayJob": JOB_NAME,
    "Pod": POD_NAME,
    POD_GROUP: GROUP_NAME,
}
POD_LABELS = {*POD_KEYS.values(), RAY_CLUSTER} - {POD_NAME}


@dataclass(frozen=True)
class KueueWorkload:
    namespace: str
    name: str
    uid: str
    version: str
    owner: Owner
    conditions: dict[str, kube.Condition]
    queue: str | None
    priority_class: str | None
    # For each pod set, how many pods, and how many GPUs each has.
    pod_sets: tuple[tuple[int, int], ...]
    nodes: tuple[str, ...]
    # The total length of all earlier admissions.
    past_seconds: int | None
    # The number of evictions, by reason.
    evictions: dict[str, int]
    # The smallest number of pods that it asked to have together in one topology domain.
    slice_size: int | None = None

    @staticmethod
    def read(resource: KubeObject) -> "KueueWorkload":
        try:
            return _parse_workload(resource)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            name = "/".join(clean_word(dig(resource, "metadata", key)) for key in ("namespace", "name"))
            raise BackendError(f"the Workload {name} is not as Kueue writes one ({error!r})") from error

    def true_condition(self, name: str) -> kube.Condition | None:
        condition = self.conditions.get(name)
        return condition if condition and condition.is_true else None

    def ending(self, name: str) -> Ending | None:
        """The ending that the condition Evicted or Finished states, if it is true."""
        condition = self.true_condition(name)
        return Ending(condition.time, name, condition.reason, condition.message) if condition else None


class WorkloadFinder:
    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        # An upgrade may remove a version, whose 404 would look like a deleted Workload, so it is looked up each time.
        served = [each["version"] for each in (api.find(f"/apis/{_API_GROUP}") or {}).get("versions", ())]
        version = next((each for each in _VERSIONS if each in served), None)
        if not version:
            problem = f"serves Kueue's {listed(served)}, but not v1beta1 or v1beta2" if served else "has no Kueue"
            raise BackendError(f"the cluster at {api.address} {problem}")
        self.version = version

    def path(self, namespace: str | None) -> str:
        return f"/apis/{_API_GROUP}/{self.version}" + (f"/namespaces/{namespace}" if namespace else "") + "/workloads"

    def every(self, forbidden: set[str | None] | None = None) -> Iterator[KubeObject]:
        """Lists all Workloads. With `forbidden`, unreadable namespaces are added to it and skipped, unless all are."""
        namespaces = self._api.settings.namespaces or (None,)
        for namespace in namespaces:
            try:
                yield from self._api.items(self.path(namespace))
            except kube.KubernetesError as error:
                if forbidden is None or not kube.is_forbidden(error) or {*forbidden, namespace} == {*namespaces}:
                    raise
                log.warning("namespace %s is not swept: %s", namespace, error)
                forbidden.add(namespace)

    def by_name(self, namespace: str, name: str) -> KueueWorkload | None:
        resource = self._api.find(f"{self.path(namespace)}/{name}")
        return KueueWorkload.read(resource) if resource else None

    def by_owner(self, namespace: str, name: str) -> list[KueueWorkload]:
        """The Workloads of the jobs that now have this name. For a pod of a group, the group's Workload."""
        found: list[KueueWorkload] = []
        for owner in self._owners(namespace, name):
            if group := dig(owner, "metadata", "labels", GROUP_NAME):
                found += filter(None, [self.by_name(namespace, group)])
            else:
                selector = f"{_API_GROUP}/job-uid={owner['metadata']['uid']}"
                found += map(KueueWorkload.read, self._api.items(self.path(namespace), labelSelector=selector))
        return found

    def by_owner_reference(self, namespace: str, name: str) -> list[KueueWorkload]:
        """A slow search, for an owner that is gone, forbidden or of another kind, or a Workload without a label."""
        return [
            KueueWorkload.read(resource)
            for resource in self._api.items(self.path(namespace))
            if any(each["name"] == name for each in dig(resource, "metadata", "ownerReferences") or ())
        ]

    def _owners(self, namespace: str, name: str) -> Iterator[KubeObject]:
        for kind in OWNER_KINDS.values():
            try:
                yield from filter(None, [self._api.find(kind.path(namespace, name))])
            except kube.KubernetesError as error:
                # Kubernetes checks the role first, so even a kind that is not installed may be forbidden.
                if not kube.is_forbidden(error):
                    raise


def pod_selectors(owner: Owner, resource: KubeObject | None) -> list[Selector]:
    found = [Selector(POD_KEYS[owner.kind], owner.name)] if owner.kind in POD_KEYS else []
    if owner.kind == "RayJob" and (cluster := clean_word(dig(resource, "status", "rayClusterName"))):
        found.append(Selector(RAY_CLUSTER, cluster))
    return [each for each in found if each.key == POD_NAME or len(each.value) <= _MAX_LABEL_LENGTH]


def may_own(owner: Owner, pod: KubeObject) -> bool:
    """False if the pod carries the UID of another job of the same name. If it has none, only its start can tell."""
    metadata = pod["metadata"]
    if owner.kind == "Pod":
        return bool(metadata["uid"] == owner.uid)
    if owner.kind == "JobSet":
        return dig(metadata, "labels", "jobset.sigs.k8s.io/jobset-uid") in (None, owner.uid)
    parents = [each["uid"] for each in metadata.get("ownerReferences") or () if each["kind"] == owner.kind]
    return not parents or owner.uid in parents


def owner_notes(owner: Owner, resource: KubeObject) -> list[StatusNote]:
    """The owner's true conditions, as notes."""
    subject = f"{owner.kind}/{owner.name}"
    notes = [each.as_note(subject) for each in kube.conditions_of(resource).values() if each.is_true]
    status = resource.get("status") or {}
    if owner.kind == "RayJob" and (end := kube.parse_time(status.get("endTime"))):  # a RayJob has no conditions
        states = clean_word(status.get("jobStatus")), clean_word(status.get("jobDeploymentStatus")).upper()
        what = "Failed=True" if "FAILED" in states else "Complete=True"
        notes.append(StatusNote(end, subject, what, *kube.reason_and_message(status)))
    return notes


def _parse_workload(resource: KubeObject) -> KueueWorkload:
    metadata, spec, status = resource["metadata"], resource.get("spec") or {}, resource.get("status") or {}
    assignments = dig(status, "admission", "podSetAssignments") or ()
    admitted = {each.get("name"): each["count"] for each in assignments if "count" in each}
    past = status.get("accumulatedPastExecutionTimeSeconds", status.get("accumulatedPastExexcutionTimeSeconds"))
    evictions: dict[str, int] = {}
    for each in dig(status, "schedulingStats", "evictions") or ():
        cause = clean_word(each.get("underlyingCause")) if each["reason"] == "Deactivated" else ""
        reason = clean_word(each["reason"]) + (f"DueTo{cause}" if cause else "")
        evictions[reason] = evictions.get(reason, 0) + int(each["count"])
    pod_sets = []
    for each in spec.get("podSets") or ():
        count = int(admitted.get(each.get("name"), each.get("count", 1)))
        pod_sets.append((count, kube.pod_gpus(each.get("template"))))
    return KueueWorkload(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        version=metadata["resourceVersion"],
        owner=_parse_owner(metadata),
        conditions=kube.conditions_of(resource),
        queue=clean_word(spec.get("queueName")) or None,
        priority_class=clean_word(dig(spec, "priorityClassRef", "name") or spec.get("priorityClassName")) or None,
        pod_sets=tuple(pod_sets),
        nodes=tuple(clean_word(node) for each in assignments for node in _assigned_hosts(each)),
        past_seconds=None if past is None else int(past),
        evictions=evictions,
        slice_size=min(filter(None, map(_slice_size, spec.get("podSets") or ())), default=None),
    )


def _slice_size(pod_set: KubeObject) -> int:
    """0 for a slice of one host, which says how pods share a node and nothing about racks."""
    request = pod_set.get("topologyRequest") or {}
    return 0 if request.get("podSetSliceRequiredTopology") == _HOSTNAME else int(request.get("podSetSliceSize") or 0)


def _parse_owner(metadata: KubeObject) -> Owner:
    references = metadata.get("ownerReferences") or ()
    is_group = dig(metadata, "annotations", "kueue.x-k8s.io/is-group-workload") == "true"
    if is_group or (len(references) > 1 and all(each["kind"] == "Pod" for each in references)):
        return Owner(POD_GROUP, metadata["name"], metadata["uid"])
    if not references:
        return Owner("Workload", metadata["name"], metadata["uid"])
    first = next((each for each in references if each.get("controller")), references[0])
    return Owner(clean_word(first["kind"]), clean_word(first["name"]), clean_word(first["uid"]))


def _assigned_hosts(pod_set: KubeObject) -> Iterator[str]:
    """The host names in a pod set's topology assignment. Its other levels name racks or blocks."""
    assignment = pod_set.get("topologyAssignment") or {}
    levels = assignment.get("levels") or []
    if _HOSTNAME not in levels:
        return
    level = levels.index(_HOSTNAME)
    yield from (domain["values"][level] for domain in assignment.get("domains") or ())
    for part in assignment.get("slices") or ():
        values = part["valuesPerLevel"][level]
        if each := values.get("individual"):
            yield from (each.get("prefix", "") + root + each.get("suffix", "") for root in each["roots"])
        else:
            yield values["universal"]
