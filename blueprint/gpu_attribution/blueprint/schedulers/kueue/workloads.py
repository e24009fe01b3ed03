"""Reads a Workload, in either version of the API."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.kueue import owners
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi, KubernetesError
from gpu_attribution.blueprint.schedulers.kueue.model import Owner
from gpu_attribution.blueprint.schedulers.kueue.objects import (
    Condition,
    KubeObject,
    clean_word,
    conditions_of,
    dig,
    gpus_of,
)
from gpu_attribution.blueprint.schedulers.kueue.owners import POD_GROUP
from gpu_attribution.engine.text.wording import listed

NO_OWNER = "Workload"

_HOSTNAME = "kubernetes.io/hostname"
_UNHEALTHY = re.compile(r"(?:unhealthy node\(s\)|node failures, including): ([\w., -]+)", re.ASCII)


@dataclass(frozen=True)
class KueueWorkload:
    namespace: str
    name: str
    uid: str
    version: str
    owner: Owner
    conditions: dict[str, Condition]
    queue: str | None
    priority_class: str | None
    # For each pod set, how many pods, and how many GPUs each has.
    pod_sets: tuple[tuple[int, int], ...]
    nodes: tuple[str, ...]
    # The seconds that earlier admissions lasted, all together.
    past_seconds: int | None
    # How many, by reason.
    evictions: dict[str, int]
    # The fewest pods that it asked to have together in one domain.
    slice_size: int | None = None

    def holding(self, name: str) -> Condition | None:
        condition = self.conditions.get(name)
        return condition if condition and condition.holds else None


def read_workload(thing: KubeObject) -> KueueWorkload:
    try:
        return _read(thing)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        name = "/".join(clean_word(dig(thing, "metadata", key)) for key in ("namespace", "name"))
        raise BackendError(f"the Workload {name} is not as Kueue writes one ({error!r})") from error


def named_unhealthy(message: str) -> list[str]:
    """The nodes in the message of an eviction for NodeFailures."""
    match = _UNHEALTHY.search(message)
    return re.findall(r"[a-z0-9][a-z0-9.-]*", match[1]) if match else []


def _read(thing: KubeObject) -> KueueWorkload:
    metadata, spec, status = thing["metadata"], thing.get("spec") or {}, thing.get("status") or {}
    assignments = dig(status, "admission", "podSetAssignments") or ()
    admitted = {each.get("name"): each["count"] for each in assignments if "count" in each}
    past = status.get("accumulatedPastExecutionTimeSeconds", status.get("accumulatedPastExexcutionTimeSeconds"))
    evictions: dict[str, int] = {}
    for each in dig(status, "schedulingStats", "evictions") or ():
        cause = clean_word(each.get("underlyingCause")) if each["reason"] == "Deactivated" else ""
        reason = clean_word(each["reason"]) + (f"DueTo{cause}" if cause else "")
        evictions[reason] = evictions.get(reason, 0) + int(each["count"])
    return KueueWorkload(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        version=metadata["resourceVersion"],
        owner=_owner(metadata),
        conditions=conditions_of(thing),
        queue=clean_word(spec.get("queueName")) or None,
        priority_class=clean_word(dig(spec, "priorityClassRef", "name") or spec.get("priorityClassName")) or None,
        pod_sets=tuple(
            (
                int(admitted.get(each.get("name"), each.get("count", 1))),
                sum(map(gpus_of, dig(each, "template", "spec", "containers") or ())),
            )
            for each in spec.get("podSets") or ()
        ),
        nodes=tuple(clean_word(node) for each in assignments for node in _hosts(each.get("topologyAssignment") or {})),
        past_seconds=None if past is None else int(past),
        evictions=evictions,
        slice_size=min(filter(None, map(_slice_size, spec.get("podSets") or ())), default=None),
    )


def _slice_size(pod_set: KubeObject) -> int:
    """A slice of one host says how pods share a node, and nothing of racks."""
    request = pod_set.get("topologyRequest") or {}
    return 0 if request.get("podSetSliceRequiredTopology") == _HOSTNAME else int(request.get("podSetSliceSize") or 0)


def _owner(metadata: KubeObject) -> Owner:
    references = metadata.get("ownerReferences") or ()
    is_group = dig(metadata, "annotations", "kueue.x-k8s.io/is-group-workload") == "true"
    if is_group or (len(references) > 1 and all(each["kind"] == "Pod" for each in references)):
        return Owner(POD_GROUP, metadata["name"], metadata["uid"])
    if not references:
        return Owner(NO_OWNER, metadata["name"], metadata["uid"])
    first = next((each for each in references if each.get("controller")), references[0])
    return Owner(clean_word(first["kind"]), clean_word(first["name"]), clean_word(first["uid"]))


def _hosts(assignment: KubeObject) -> Iterator[str]:
    """The other levels name racks or blocks."""
    if _HOSTNAME not in (levels := assignment.get("levels") or []):
        return
    level = levels.index(_HOSTNAME)
    yield from (domain["values"][level] for domain in assignment.get("domains") or ())
    for part in assignment.get("slices") or ():
        values = part["valuesPerLevel"][level]
        if each := values.get("individual"):
            yield from (each.get("prefix", "") + root + each.get("suffix", "") for root in each["roots"])
        else:
            yield values["universal"]


GROUP = "kueue.x-k8s.io"
_VERSIONS = ("v1beta2", "v1beta1")
log = logging.getLogger(__name__)


class WorkloadFinder:
    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        # Asked each time: an upgrade may take a version away, and its 404 must not pass for a deleted Workload.
        served = [each["version"] for each in (api.find(f"/apis/{GROUP}") or {}).get("versions", ())]
        if not (version := next((each for each in _VERSIONS if each in served), None)):
            problem = f"serves Kueue's {listed(served)}, but not v1beta1 or v1beta2" if served else "has no Kueue"
            raise BackendError(f"the cluster at {api.address} {problem}")
        self.version = version

    def path(self, namespace: str | None) -> str:
        return f"/apis/{GROUP}/{self.version}" + (f"/namespaces/{namespace}" if namespace else "") + "/workloads"

    def every(self, refused: set[str | None] | None = None) -> Iterator[KubeObject]:
        """Given `refused`, a namespace whose role is gone is added to it and passed over, unless all are."""
        namespaces = self._api.settings.namespaces or (None,)
        for namespace in namespaces:
            try:
                yield from self._api.items(self.path(namespace))
            except KubernetesError as refusal:
                if refused is None or refusal.status != HTTPStatus.FORBIDDEN or {*refused, namespace} == {*namespaces}:
                    raise
                log.warning("namespace %s is not swept: %s", namespace, refusal)
                refused.add(namespace)

    def named(self, namespace: str, name: str) -> KueueWorkload | None:
        thing = self._api.find(f"{self.path(namespace)}/{name}")
        return read_workload(thing) if thing else None

    def of_owner(self, namespace: str, name: str) -> list[KueueWorkload]:
        """Of the jobs that have this name now. For a pod of a group, the group's."""
        found: list[KueueWorkload] = []
        for owner in self._owners(namespace, name):
            if group := dig(owner, "metadata", "labels", owners.GROUP_NAME):
                found += filter(None, [self.named(namespace, group)])
            else:
                selector = f"{GROUP}/job-uid={owner['metadata']['uid']}"
                found += map(read_workload, self._api.items(self.path(namespace), labelSelector=selector))
        return found

    def referring_to(self, namespace: str, name: str) -> list[KueueWorkload]:
        """The slow way, for an owner that is gone, hidden from us or of another kind, or a Workload with no label."""
        return [
            read_workload(thing)
            for thing in self._api.items(self.path(namespace))
            if any(each["name"] == name for each in dig(thing, "metadata", "ownerReferences") or ())
        ]

    def _owners(self, namespace: str, name: str) -> Iterator[KubeObject]:
        for kind in owners.KINDS:
            try:
                yield from filter(None, [self._api.find(owners.path_of(kind, namespace, name))])
            except KubernetesError as refusal:
                # A role is checked first, so a kind that is not even installed may be forbidden.
                if refusal.status != HTTPStatus.FORBIDDEN:
                    raise
