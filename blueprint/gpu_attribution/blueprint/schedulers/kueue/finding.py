"""Finds Workloads: all of them, or those that a name stands for."""

import logging
from collections.abc import Iterator
from http import HTTPStatus

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.kueue import owners
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi, KubernetesError
from gpu_attribution.blueprint.schedulers.kueue.objects import KubeObject, dig
from gpu_attribution.blueprint.schedulers.kueue.workloads import KueueWorkload, read_workload
from gpu_attribution.engine.text.wording import listed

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
