"""Builds the queries for one stream of one job, and tells which job, pod and node an entry belongs to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

from gpu_attribution.blueprint.collectors.loki.client import LokiEntry
from gpu_attribution.blueprint.collectors.loki.times import SECOND, nanoseconds
from gpu_attribution.blueprint.core import logql
from gpu_attribution.blueprint.core.connectors import Attempt, Pod
from gpu_attribution.blueprint.core.logql import LabelMatcher
from gpu_attribution.blueprint.core.settings.loki import LokiStream
from gpu_attribution.engine.model.hosts import Hosts, short_name

# Loki accepts queries of 128 KiB, and a query may repeat its list of names for each of four labels.
_BATCH_BYTES = 12_000
_DOMAIN_OR_PORT = "(?:[.:].+)?"
_CLOCK_SLACK = 2 * SECOND


def build_query(stream: LokiStream, conditions: Sequence[LabelMatcher], *, filtered: bool = True) -> str:
    indexed = [each for each in conditions if each.label not in stream.structured_metadata]
    stages = [f"| {each}" for each in conditions if each.label in stream.structured_metadata]
    if filtered and stream.line_regex:
        stages.append(logql.line_filter(stream.line_regex))
    return " ".join(["{" + ", ".join(map(str, [*stream.matchers, *indexed])) + "}", *stages])


class JobQueries:
    def __init__(self, stream: LokiStream, attempt: Attempt) -> None:
        self._stream, self._workload = stream, attempt.workload
        self._ids = set(filter(None, (attempt.workload.id, *attempt.aliases)))
        self._namespace, _, name = (attempt.workload.id or "").rpartition("/")
        if stream.namespace_label and self._namespace:
            self._ids.add(name)
        self._pods: defaultdict[str | None, list[Pod]] = defaultdict(list)
        if stream.pod_label:
            for pod in sorted(attempt.pods, key=lambda pod: pod.began):
                self._pods[pod.name].append(pod)
            # The other pods' logs come from their kubelets, and would be counted twice.
            self._ids = {pod.name for pod in attempt.pods if pod.missing}
        self._nodes = {node.lower(): node for node in attempt.workload.nodes}
        self.hosts = Hosts(attempt.workload.nodes)
        self._allocated = cache(self._find_node)

    def __iter__(self) -> Iterator[str]:
        return self.queries()

    def queries(self, conditions: Sequence[LabelMatcher] = (), line_regex: str | None = None) -> Iterator[str]:
        """Yields the queries, optionally with more label conditions, or with another filter than the stream's."""
        stream = self._stream.model_copy(update={"line_regex": line_regex}) if line_regex else self._stream
        required = ((stream.cluster_label, self._workload.cluster), (stream.namespace_label, self._namespace))
        fixed = [LabelMatcher(label, "=", logql.quote(value)) for label, value in required if label and value]
        fixed += conditions
        if not stream.tying_labels:
            yield build_query(stream, fixed)
        for regex in self._regexes():
            exclusions: list[LabelMatcher] = []
            for label in stream.tying_labels:
                # The regex is anchored for structured metadata, where Loki lets some regexes match part of the value.
                literal = logql.quote(f"^{regex}$" if label in stream.structured_metadata else regex)
                yield build_query(stream, [*fixed, LabelMatcher(label, "=~", literal), *exclusions])
                # Later queries exclude this match, so that a line with two of the labels is returned only once.
                exclusions.append(LabelMatcher(label, "!~", literal))

    def owns(self, entry: LokiEntry) -> bool:
        """Whether an entry is the job's. A query's regex may also match others."""
        if self._stream.pod_label:
            pod = self.pod_of(entry)
            return bool(pod and pod.missing)
        if self._stream.kind == "job":
            return any(entry.get(label) in self._ids for label in self._stream.job_label)
        return self._stream.kind != "node" or self.node_of(entry) is not None

    def pod_of(self, entry: LokiEntry) -> Pod | None:
        """The pod that wrote an entry. Its time counts too, since a pod may be recreated under the same name."""
        same_name = self._pods.get(entry.get(self._stream.pod_label), ())
        return next((pod for pod in reversed(same_name) if nanoseconds(pod.began) - _CLOCK_SLACK <= entry.time), None)

    def node_of(self, entry: LokiEntry) -> str | None:
        """The entry's node as the scheduler spells it; None unless it is one of the job's nodes."""
        if pod := self.pod_of(entry):
            return pod.node
        for label in self._stream.node_label:
            host = entry.get(label)
            if node := host and self._allocated(host):
                return node
        return None

    def _find_node(self, host: str) -> str | None:
        name = (host.partition(":")[0] if host.count(":") == 1 else host).lower().rstrip(".")
        if name in self._nodes:
            return self._nodes[name]
        node = self.hosts.allocated(name)
        if node is None or name == short_name(name) or node == short_name(node):
            return node
        # Two full names are one host only if the shorter begins the longer.
        return node if name.startswith(f"{node.lower()}.") or node.lower().startswith(f"{name}.") else None

    def _regexes(self) -> Iterator[str]:
        if self._stream.kind == "job":
            yield from map(logql.any_of, _batches(self._ids))
        else:
            short = set(map(short_name, self._workload.nodes))
            yield from (logql.any_of(names) + _DOMAIN_OR_PORT for names in _batches(short | set(map(str.lower, short))))


def _batches(names: set[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for name in sorted(names):
        if batch and size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(name)
        size += len(name.encode()) + 1
    if batch:
        yield batch
