"""The kinds of job that own Workloads, and how to select the pods of each."""

from typing import NamedTuple

from gpu_attribution.blueprint.schedulers.kueue.api import (
    KubeObject,
    clean_message,
    clean_word,
    conditions_of,
    dig,
    parse_time,
)
from gpu_attribution.blueprint.schedulers.kueue.model import Owner, StatusNote

POD_GROUP = "PodGroup"

JOB_NAME = "batch.kubernetes.io/job-name"
JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"
GROUP_NAME = "kueue.x-k8s.io/pod-group-name"
KUBEFLOW_NAME = "training.kubeflow.org/job-name"
RAY_CLUSTER = "ray.io/cluster"
# This is a field selector. The others are labels.
POD_NAME = "metadata.name"


class _Kind(NamedTuple):
    api: str
    plural: str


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
    "PyTorchJob": KUBEFLOW_NAME,
    # The Job that submits a RayJob has the same name, and prints the driver's output.
    "RayJob": JOB_NAME,
    "Pod": POD_NAME,
    POD_GROUP: GROUP_NAME,
}

_MAX_LABEL_LENGTH = 63


def owner_path(kind: str, namespace: str, name: str) -> str:
    return f"{OWNER_KINDS[kind].api}/namespaces/{namespace}/{OWNER_KINDS[kind].plural}/{name}"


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
    true_conditions = (each for each in conditions_of(resource).values() if each.is_true)
    notes = [StatusNote(each.time, subject, f"{each.type}=True", each.reason, each.message) for each in true_conditions]
    status = resource.get("status") or {}
    if owner.kind == "RayJob" and (end := parse_time(status.get("endTime"))):  # a RayJob has no conditions
        states = clean_word(status.get("jobStatus")), clean_word(status.get("jobDeploymentStatus")).upper()
        what = "Failed=True" if "FAILED" in states else "Complete=True"
        reason, message = clean_word(status.get("reason")), clean_message(status.get("message"))
        notes.append(StatusNote(end, subject, what, reason, message))
    return notes
