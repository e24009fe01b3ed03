"""Works out which cluster each of Loki's entries comes from, and asks Loki whether it holds another."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from gpu_attribution.blueprint.collectors import clusters
from gpu_attribution.blueprint.collectors.clusters import Exclusion, SourceOrigin
from gpu_attribution.blueprint.collectors.loki.client import LokiClient, LokiEntry
from gpu_attribution.blueprint.collectors.loki.paging import PagedReader, TimeSpan
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries, build_query
from gpu_attribution.blueprint.collectors.loki.times import HOUR, nanoseconds
from gpu_attribution.blueprint.core import logql
from gpu_attribution.blueprint.core.connectors import BackendError, Request
from gpu_attribution.blueprint.core.logql import LabelMatcher
from gpu_attribution.blueprint.core.settings.loki import LokiStream
from gpu_attribution.engine.model.hosts import short_name

SETTING = "each stream's `cluster_label`, or its `selector`"

_HOST_LABELS = ("host", "hostname", "node")
# A node's own name stands this near the start of a line.
_PREFIX_LENGTH = 48
_LOOK_BACK = 24 * HOUR
_MOST_WITNESSES = 1000


class EntryOrigins:
    """Of the entries of one stream, for one job."""

    def __init__(self, stream: LokiStream, job: JobQueries, request: Request) -> None:
        self._stream, self._job = stream, job
        # An operator who names such a label has chosen the cluster already.
        named = {stream.cluster_label if request.workload.cluster else None, *(each.label for each in stream.matchers)}
        self._chosen = bool(named.intersection((*clusters.CLUSTER_LABELS, stream.cluster_label or "")))
        self._labels = [] if self._chosen else [each for each in clusters.DISTINGUISHING_LABELS if each not in named]
        self._labels += clusters.USER_LABELS if stream.kind == "job" and not stream.pod_label else ()
        self._hosts = stream.node_label or _HOST_LABELS
        # Every origin that was given, and those that only a line's own prefix showed.
        self.seen: set[SourceOrigin] = set()
        self._last: tuple[object, object, SourceOrigin] | None = None

    def of(self, entry: LokiEntry) -> SourceOrigin:
        # The entries of one Loki stream share their labels, and mostly come in a row.
        if not (self._last and self._last[0] is entry.labels and self._last[1] == entry.metadata):
            self._last = entry.labels, entry.metadata, self._from_labels(entry)
        origin = self._last[2]
        if origin.node and not (origin.domain or self._chosen):
            name = short_name(origin.node)
            if (start := entry.line.find(f" {name}", 0, _PREFIX_LENGTH + len(name))) >= 0:
                host = entry.line[start + 1 : start + 256].partition(" ")[0]
                # In a group of its own: that a line has no prefix says nothing of its domain.
                in_prefix = origin._replace(group=f"{origin.group} prefix", domain=clusters.domain_of(host))
                if short_name(host) == name:
                    self.seen.add(in_prefix)
                    origin = in_prefix if in_prefix.domain else origin
        self.seen.add(origin)
        return origin

    def _from_labels(self, entry: LokiEntry) -> SourceOrigin:
        node = self._job.node_of(entry) if self._stream.kind == "node" else None
        hosts = [host for label in self._hosts if (host := entry.get(label))]
        # Another of the labels may name a relay.
        hosts = [host for host in hosts if not node or self._job.hosts.allocated(host.partition(":")[0]) == node]
        domain = "" if self._chosen else next(filter(None, map(clusters.domain_of, hosts)), "")
        return SourceOrigin(self._stream.name, node or "", domain, clusters.labels_of(entry.get, self._labels))


def sort_out(
    seen: set[SourceOrigin],
    client: LokiClient,
    streams: Sequence[LokiStream],
    request: Request,
    domains: clusters.Domains,
) -> dict[SourceOrigin, Exclusion]:
    """Those that must not be read. This cluster's nodes may be quiet, so a job's own lines may show only the other."""
    workload = request.workload
    refused = clusters.find_exclusions(seen, workload, domains, SETTING)
    unsure = [each for each in seen if each not in refused and not clusters.is_marked_as_own(each, workload)]
    unsure = [each for each in unsure if each.domain not in (domains or ())]
    try:
        witnesses = {*_other_labels(unsure, client, streams, request)}
        witnesses.update(_other_domains(unsure, client, streams, request) if domains is None else ())
    except BackendError as error:
        named = [each for each in unsure if each.domain or any(map(each.get, clusters.CLUSTER_LABELS))]
        return refused | dict.fromkeys(named, Exclusion(f"Loki did not say what else it holds: {error}", certain=False))
    if not witnesses:
        return refused
    refused |= clusters.find_exclusions(seen | witnesses, workload, domains, SETTING)
    return {origin: refusal for origin, refusal in refused.items() if origin in seen}


def _other_labels(
    unsure: Sequence[SourceOrigin], client: LokiClient, streams: Sequence[LokiStream], request: Request
) -> Iterator[SourceOrigin]:
    for label in clusters.CLUSTER_LABELS:
        if values := {value for each in unsure if (value := each.get(label))}:
            others = [LabelMatcher(label, "=~", "`.+`"), LabelMatcher(label, "!~", logql.quote(logql.any_of(values)))]
            own = [LabelMatcher(label, "=", logql.quote(request.workload.cluster))] if request.workload.cluster else []
            for conditions in filter(None, (own, others)):
                queries = [
                    build_query(stream, [*conditions, LabelMatcher(tie, "=~", "`.+`")], filtered=False)
                    for stream in streams
                    for tie in stream.tying_labels
                ]
                if entries := _latest(client, request, queries, 1):
                    yield SourceOrigin("", "", "", clusters.labels_of(entries[0].get, [label]))
                    break


def _other_domains(
    unsure: Sequence[SourceOrigin], client: LokiClient, streams: Sequence[LokiStream], request: Request
) -> Iterator[SourceOrigin]:
    if not (domains := {each.domain for each in unsure} - {""}):
        return
    in_those = logql.quote(rf"(?i:[^.]+\.{logql.any_of(domains)}\.?(?::\d+)?)")
    for stream in (each for each in streams if each.kind == "node"):
        job = JobQueries(stream, request.attempt)
        queries = job.queries([LabelMatcher(label, "!~", in_those) for label in stream.node_label])
        origins = EntryOrigins(stream, job, request)
        for entry in filter(job.owns, _latest(client, request, queries, _MOST_WITNESSES)):
            origins.of(entry)
        yield from origins.seen


def _latest(client: LokiClient, request: Request, queries: Iterable[str], most: int) -> list[LokiEntry]:
    end = nanoseconds(request.end) + HOUR
    reading = PagedReader(client, request, TimeSpan(end - _LOOK_BACK, end), first_slice=_LOOK_BACK)
    entries = list(islice(reading.samples(queries, most), most))
    if reading.failure:
        raise reading.failure
    return entries
