"""One look at the cluster. Each list is fetched once, however many Workloads need it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, TypeVar

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.kueue import owners
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi, KubernetesError
from gpu_attribution.blueprint.schedulers.kueue.model import Owner, StatusNote
from gpu_attribution.blueprint.schedulers.kueue.objects import (
    Condition,
    KubeObject,
    clean_message,
    clean_word,
    conditions_of,
    dig,
    parse_time,
)
from gpu_attribution.blueprint.schedulers.kueue.owners import POD_NAME, Selector

T = TypeVar("T")
Conditions = Mapping[str, Condition]

# Beyond these, one list of all is cheaper than a request for each.
_FEW_WORKLOADS = 4
_FEW_NODES = 32
_POD_LABELS = {*owners.POD_KEYS.values(), owners.RAY_CLUSTER} - {POD_NAME}


class ClusterSnapshot:
    """A read that fails gives None, and leaves its reason in `gaps` with whether it may pass."""

    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        self._namespace, self._in_bulk = "", False
        self._of_cluster: dict[object, Any] = {}
        self._of_namespace: dict[object, Any] = {}
        self.gaps: dict[str, bool] = {}

    def enter(self, namespace: str, workloads: int) -> None:
        self._namespace, self._in_bulk, self._of_namespace = namespace, workloads > _FEW_WORKLOADS, {}

    def events(self) -> Mapping[str, list[StatusNote]]:
        """By the UID of their object. A selector could name only one object, and a job has thousands."""
        path = f"/api/v1/namespaces/{self._namespace}/events"
        return self._once(self._of_namespace, path, lambda: _by_object(self._api.items(path), "uid")) or {}

    def node_events(self) -> Mapping[str, list[StatusNote]]:
        """By name: the kubelet puts a node's name where its UID belongs."""

        def read() -> dict[str, list[StatusNote]]:
            return _by_object(self._api.items("/api/v1/events", fieldSelector="involvedObject.kind=Node"), "name")

        return self._once(self._of_cluster, "events", read) or {}

    def owner(self, owner: Owner) -> KubeObject | None:
        if owner.kind not in owners.KINDS or owner.kind == "Pod":
            return None
        path = owners.path_of(owner.kind, self._namespace, owner.name)
        thing = self._once(self._of_namespace, path, lambda: self._api.find(path))
        return thing if dig(thing, "metadata", "uid") == owner.uid else None

    def pods(self, selector: Selector) -> Sequence[KubeObject] | None:
        path = f"/api/v1/namespaces/{self._namespace}/pods"
        if self._in_bulk:
            index = self._once(self._of_namespace, path, lambda: _by_selector(self._api.items(path)))
            return None if index is None else index.get(selector, [])
        query = {"fieldSelector" if selector.key == POD_NAME else "labelSelector": "=".join(selector)}
        return self._once(self._of_namespace, selector, lambda: list(self._api.items(path, **query)))

    def nodes(self, names: Collection[str]) -> Mapping[str, Conditions | None]:
        """None for a node that is gone. One that could not be read is left out."""
        path = "/api/v1/nodes"

        def every() -> dict[str, Conditions]:
            return {each["metadata"]["name"]: conditions_of(each) for each in self._api.items(path)}

        def one(name: str) -> dict[str, Conditions | None]:
            return {name: conditions_of(node) if (node := self._api.find(f"{path}/{name}")) else None}

        if len(names) + len(self._of_cluster) > _FEW_NODES or path in self._of_cluster:
            listed = self._once(self._of_cluster, path, every)
            return {} if listed is None else {name: listed.get(name) for name in names}
        found: dict[str, Conditions | None] = {}
        for name in names:
            if (node := self._once(self._of_cluster, (path, name), lambda: one(name))) is None:  # noqa: B023
                break
            found |= node
        return found

    def _once(self, known: dict[object, Any], key: object, read: Callable[[], T]) -> T | None:
        if key not in known:
            try:
                known[key] = read()
            except BackendError as error:
                known[key] = error
        if isinstance(failure := known[key], BackendError):
            self.gaps[str(failure)] = not (
                isinstance(failure, KubernetesError) and failure.status == HTTPStatus.FORBIDDEN
            )
            return None
        result: T = known[key]
        return result


def _by_selector(pods: Iterable[KubeObject]) -> dict[Selector, list[KubeObject]]:
    index = defaultdict(list)
    for pod in pods:
        metadata = pod["metadata"]
        metadata.pop("managedFields", None)  # most of a pod's size
        index[Selector(POD_NAME, metadata["name"])].append(pod)
        for key, value in (metadata.get("labels") or {}).items():
            if key in _POD_LABELS:
                index[Selector(key, value)].append(pod)
    return index


def _by_object(events: Iterable[KubeObject], key: str) -> dict[str, list[StatusNote]]:
    index: defaultdict[str, list[StatusNote]] = defaultdict(list)
    for event in events:
        index[dig(event, "involvedObject", key)] += _as_notes(event)
    return index


def _as_notes(event: KubeObject) -> Iterator[StatusNote]:
    """At its first and last time, which the two Event APIs keep in different fields."""
    subject = "/".join(clean_word(dig(event, "involvedObject", key)) for key in ("kind", "name"))
    stamps = [
        *map(event.get, ("firstTimestamp", "lastTimestamp", "eventTime")),
        dig(event, "series", "lastObservedTime"),
    ]
    what = "Warning" if event.get("type") == "Warning" else "Normal"
    for time in sorted(set(filter(None, map(parse_time, stamps)))):
        yield StatusNote(time, subject, what, clean_word(event.get("reason")), clean_message(event.get("message")))
