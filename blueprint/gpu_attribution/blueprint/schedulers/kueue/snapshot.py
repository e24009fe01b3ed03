"""One look at the cluster. Each list is fetched once, however many Workloads need it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.kueue import api as kube
from gpu_attribution.blueprint.schedulers.kueue.api import Condition, KubeObject, KubernetesApi, dig
from gpu_attribution.blueprint.schedulers.kueue.model import Owner, StatusNote
from gpu_attribution.blueprint.schedulers.kueue.workloads import OWNER_KINDS, POD_LABELS, POD_NAME, Selector

T = TypeVar("T")
Conditions = Mapping[str, Condition]

# Beyond these numbers, one list of all objects is cheaper than a request for each.
_MAX_SINGLE_WORKLOADS = 4
_MAX_SINGLE_NODES = 32


class ClusterSnapshot:
    """A read that fails returns nothing. Its error goes into `gaps`, with whether the failure is temporary."""

    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        self._namespace, self._in_bulk = "", False
        self._cluster_cache: dict[object, Any] = {}
        self._namespace_cache: dict[object, Any] = {}
        self.gaps: dict[str, bool] = {}

    def enter_namespace(self, namespace: str, workloads: int) -> None:
        self._namespace, self._in_bulk, self._namespace_cache = namespace, workloads > _MAX_SINGLE_WORKLOADS, {}

    def events(self) -> Mapping[str, list[StatusNote]]:
        """The namespace's Events by their object's UID. All are listed, since a selector can name only one object."""
        path = f"/api/v1/namespaces/{self._namespace}/events"
        return self._cached(self._namespace_cache, path, lambda: _index_events(self._api.items(path), "uid")) or {}

    def node_events(self) -> Mapping[str, list[StatusNote]]:
        """The nodes' Events by node name, because the kubelet puts the name where the UID belongs."""
        events = self._api.items("/api/v1/events", fieldSelector="involvedObject.kind=Node")  # fetched only when read
        return self._cached(self._cluster_cache, "events", lambda: _index_events(events, "name")) or {}

    def owner(self, owner: Owner) -> KubeObject | None:
        if owner.kind not in OWNER_KINDS or owner.kind == "Pod":
            return None
        path = OWNER_KINDS[owner.kind].path(self._namespace, owner.name)
        resource = self._cached(self._namespace_cache, path, lambda: self._api.find(path))
        return resource if dig(resource, "metadata", "uid") == owner.uid else None

    def pods(self, selector: Selector) -> Sequence[KubeObject] | None:
        path = f"/api/v1/namespaces/{self._namespace}/pods"
        if self._in_bulk:
            index = self._cached(self._namespace_cache, path, lambda: _index_by_selector(self._api.items(path)))
            return None if index is None else index.get(selector, [])
        query = {"fieldSelector" if selector.key == POD_NAME else "labelSelector": "=".join(selector)}
        return self._cached(self._namespace_cache, selector, lambda: list(self._api.items(path, **query)))

    def nodes(self, names: Collection[str]) -> Mapping[str, Conditions | None]:
        """Each node's conditions, or None if it is gone. A node that could not be read is left out."""
        path = "/api/v1/nodes"

        def read_all() -> dict[str, Conditions]:
            return {each["metadata"]["name"]: kube.conditions_of(each) for each in self._api.items(path)}

        def read_one(name: str) -> dict[str, Conditions | None]:
            node = self._api.find(f"{path}/{name}")
            return {name: kube.conditions_of(node) if node else None}

        if len(names) + len(self._cluster_cache) > _MAX_SINGLE_NODES or path in self._cluster_cache:
            listed = self._cached(self._cluster_cache, path, read_all)
            return {} if listed is None else {name: listed.get(name) for name in names}
        found: dict[str, Conditions | None] = {}
        for name in names:
            node = self._cached(self._cluster_cache, (path, name), partial(read_one, name))
            if node is None:
                break
            found |= node
        return found

    def _cached(self, cache: dict[object, Any], key: object, read: Callable[[], T]) -> T | None:
        if key not in cache:
            try:
                cache[key] = read()
            except BackendError as error:
                cache[key] = error
        if isinstance(failure := cache[key], BackendError):
            self.gaps[str(failure)] = not kube.is_forbidden(failure)
            return None
        return cast(T, cache[key])


def _index_by_selector(pods: Iterable[KubeObject]) -> dict[Selector, list[KubeObject]]:
    index = defaultdict(list)
    for pod in pods:
        metadata = pod["metadata"]
        metadata.pop("managedFields", None)  # most of a pod's size
        index[Selector(POD_NAME, metadata["name"])].append(pod)
        for key, value in (metadata.get("labels") or {}).items():
            if key in POD_LABELS:
                index[Selector(key, value)].append(pod)
    return index


def _index_events(events: Iterable[KubeObject], key: str) -> dict[str, list[StatusNote]]:
    index: defaultdict[str, list[StatusNote]] = defaultdict(list)
    for event in events:
        subject = "/".join(kube.clean_word(dig(event, "involvedObject", field)) for field in ("kind", "name"))
        what = "Warning" if event.get("type") == "Warning" else "Normal"
        # An Event gives a note for its first and its last time, which the two Event APIs keep in different fields.
        stamps = [event.get("firstTimestamp"), event.get("lastTimestamp"), event.get("eventTime")]
        stamps.append(dig(event, "series", "lastObservedTime"))
        notes = index[dig(event, "involvedObject", key)]
        for time in sorted(set(filter(None, map(kube.parse_time, stamps)))):
            notes.append(StatusNote(time, subject, what, *kube.reason_and_message(event)))
    return index
