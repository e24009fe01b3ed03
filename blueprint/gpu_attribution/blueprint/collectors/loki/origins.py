"""Keeps another cluster's lines out, both of what is read from Loki and of what was stored from it earlier."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from gpu_attribution.blueprint.collectors import clusters
from gpu_attribution.blueprint.collectors.clusters import Domains, Exclusion, SourceOrigin
from gpu_attribution.blueprint.collectors.loki.client import LokiClient, LokiEntry, PagedReader, TimeSpan
from gpu_attribution.blueprint.collectors.loki.log_builder import SECOND_LOOK_SUFFIX
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries, build_query
from gpu_attribution.blueprint.collectors.loki.times import HOUR, nanoseconds
from gpu_attribution.blueprint.core import logql
from gpu_attribution.blueprint.core.backend import standalone_request
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Request, with_nodes
from gpu_attribution.blueprint.core.logql import LabelMatcher
from gpu_attribution.blueprint.core.settings.loki import LokiSettings, LokiStream
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.stored_evidence import StoredEvidence
from gpu_attribution.engine.model.hosts import short_name
from gpu_attribution.rules.parsers.prefixes import split_system_prefix

_CLUSTER_SETTING = "each stream's `cluster_label`, or its `selector`"
_HOST_LABELS = ("host", "hostname", "node")
# A host name in a line's prefix starts within this many characters.
_PREFIX_LENGTH = 48
_LOOK_BACK = 24 * HOUR
_MAX_SAMPLE_LINES = 1000
_WORDS_COMPARED = 12
# A shipper stamps a line by its node's clock, which may be wrong.
_MARGIN = HOUR // 2


class EntryOrigins:
    """Finds the origin of each entry of one stream, for one job."""

    def __init__(self, stream: LokiStream, job: JobQueries, request: Request) -> None:
        self._stream, self._job = stream, job
        selected = {each.label for each in stream.matchers}
        if stream.cluster_label and request.workload.cluster:
            selected.add(stream.cluster_label)
        labels = clusters.labels_to_compare(selected, stream.cluster_label)
        self._cluster_is_chosen, self._labels = labels is None, labels or ()
        if stream.kind == "job" and not stream.pod_label:
            self._labels += clusters.USER_LABELS
        self._host_labels = stream.node_label or _HOST_LABELS
        # Every origin that `of` returned, and those that only a line's own prefix showed.
        self.seen: set[SourceOrigin] = set()
        self._last: tuple[object, object, SourceOrigin] | None = None

    def of(self, entry: LokiEntry) -> SourceOrigin:
        # The entries of one Loki stream share their labels, and mostly come in a row.
        if not (self._last and self._last[0] is entry.labels and self._last[1] == entry.metadata):
            self._last = entry.labels, entry.metadata, self._from_labels(entry)
        origin = self._last[2]
        if origin.node and not (origin.domain or self._cluster_is_chosen):
            name = short_name(origin.node)
            if (start := entry.line.find(f" {name}", 0, _PREFIX_LENGTH + len(name))) >= 0:
                host = entry.line[start + 1 : start + 256].partition(" ")[0]
                # Prefixes form a group of their own, since a line without a prefix says nothing about its domain.
                in_prefix = origin._replace(group=f"{origin.group} prefix", domain=clusters.domain_of(host))
                if short_name(host) == name:
                    self.seen.add(in_prefix)
                    origin = in_prefix if in_prefix.domain else origin
        self.seen.add(origin)
        return origin

    def _from_labels(self, entry: LokiEntry) -> SourceOrigin:
        node = self._job.node_of(entry) if self._stream.kind == "node" else None
        hosts = [host for label in self._host_labels if (host := entry.get(label))]
        # Only labels that name this node count, since another host label may name a relay.
        hosts = [host for host in hosts if not node or self._job.hosts.allocated(host.partition(":")[0]) == node]
        domain = "" if self._cluster_is_chosen else next(filter(None, map(clusters.domain_of, hosts)), "")
        return SourceOrigin(self._stream.name, node or "", domain, clusters.labels_of(entry.get, self._labels))


def find_excluded_origins(
    seen: set[SourceOrigin], client: LokiClient, streams: Sequence[LokiStream], request: Request, domains: Domains
) -> dict[SourceOrigin, Exclusion]:
    """The origins not to read. Loki is also asked for other clusters, since all lines in the window may be theirs."""
    workload = request.workload
    excluded = clusters.find_exclusions(seen, workload, domains, _CLUSTER_SETTING)
    unsure = [each for each in seen if each not in excluded and not clusters.is_known_as_own(each, workload, domains)]
    try:
        others_in_loki = set(_find_other_labels(unsure, client, streams, request))
        if domains is None:
            others_in_loki.update(_find_other_domains(unsure, client, streams, request))
    except BackendError as error:
        named = [each for each in unsure if each.domain or any(map(each.get, clusters.CLUSTER_LABELS))]
        exclusion = Exclusion(f"Loki did not say what else it holds: {error}", certain=False)
        return excluded | dict.fromkeys(named, exclusion)
    if not others_in_loki:
        return excluded
    excluded |= clusters.find_exclusions(seen | others_in_loki, workload, domains, _CLUSTER_SETTING)
    return {origin: exclusion for origin, exclusion in excluded.items() if origin in seen}


def _find_other_labels(
    unsure: Sequence[SourceOrigin], client: LokiClient, streams: Sequence[LokiStream], request: Request
) -> Iterator[SourceOrigin]:
    """For each cluster label in use, looks for one line with this cluster's name, or else with any other value."""
    for label in clusters.CLUSTER_LABELS:
        values = {value for each in unsure if (value := each.get(label))}
        if not values:
            continue
        others = [LabelMatcher(label, "=~", "`.+`"), LabelMatcher(label, "!~", logql.quote(logql.any_of(values)))]
        own = [LabelMatcher(label, "=", logql.quote(request.workload.cluster))] if request.workload.cluster else []
        for conditions in filter(None, (own, others)):
            queries = [
                build_query(stream, [*conditions, LabelMatcher(tying_label, "=~", "`.+`")], filtered=False)
                for stream in streams
                for tying_label in stream.tying_labels
            ]
            if entries := _latest_entries(client, request, queries, 1):
                yield SourceOrigin("", "", "", clusters.labels_of(entries[0].get, [label]))
                break


def _find_other_domains(
    unsure: Sequence[SourceOrigin], client: LokiClient, streams: Sequence[LokiStream], request: Request
) -> Iterator[SourceOrigin]:
    domains = {each.domain for each in unsure} - {""}
    if not domains:
        return
    in_known_domains = logql.quote(rf"(?i:[^.]+\.{logql.any_of(domains)}\.?(?::\d+)?)")
    for stream in (each for each in streams if each.kind == "node"):
        job = JobQueries(stream, request.attempt)
        queries = job.queries([LabelMatcher(label, "!~", in_known_domains) for label in stream.node_label])
        origins = EntryOrigins(stream, job, request)
        for entry in filter(job.owns, _latest_entries(client, request, queries, _MAX_SAMPLE_LINES)):
            origins.of(entry)
        yield from origins.seen


def _latest_entries(client: LokiClient, request: Request, queries: Iterable[str], limit: int) -> list[LokiEntry]:
    end = nanoseconds(request.end) + HOUR
    reader = PagedReader(client, request, TimeSpan(end - _LOOK_BACK, end))
    entries = list(islice(reader.samples(queries, limit), limit))
    if reader.failure:
        raise reader.failure
    return entries


def drop_excluded(
    settings: LokiSettings, stored: Sequence[StoredEvidence], fresh: EvidenceSet, attempt: Attempt
) -> list[StoredEvidence]:
    """Returns the stored evidence without the lines of Loki that the configuration has since excluded.

    Loki drops lines by age alone. So while it still has the job's time, only a stream that now gives nothing may have
    lost lines. A stored line that no stream gives, but that Loki still holds, has been excluded.
    """
    if any(each.collector == "loki" and each.error and each.status != "empty" for each in fresh.coverage):
        return list(stored)
    sources = (item.header.source for item in fresh.items)
    answering = {_stream_name(source) for source in sources if not source.endswith(SECOND_LOOK_SUFFIX)} - {None}
    silent = {stream.name for stream in settings.streams} - answering

    def may_be_lost(evidence: StoredEvidence) -> bool:
        stream, node = _stream_name(evidence.header.source), evidence.header.node
        if stream is None:
            return True
        if answering and stream not in silent:
            return False
        return not (node and evidence.quotes and _is_still_in_loki(settings, attempt, node, evidence.quotes[0]))

    return list(filter(may_be_lost, stored))


def _stream_name(source: str) -> str | None:
    return source.split("/")[1] if source.startswith("loki/") else None


def _is_still_in_loki(settings: LokiSettings, attempt: Attempt, node: str, quote: str) -> bool:
    """Whether Loki holds a node's line from the job's time, in any stream."""
    workload = attempt.workload
    # Only words are compared, because Loki may hold the line as JSON, with its punctuation escaped.
    words = re.findall(r"[A-Za-z0-9]+", split_system_prefix(quote)[1])[:_WORDS_COMPARED]
    if not (words and workload.start):
        return False
    labels: list[str] = []
    for stream in settings.streams:
        if stream.kind == "node":
            labels += (label for label in stream.node_label if label not in stream.structured_metadata)
    end = nanoseconds(workload.end) + _MARGIN if workload.end else time.time_ns()
    span = TimeSpan(nanoseconds(workload.start) - _MARGIN, end)
    reader = PagedReader(LokiClient(settings), standalone_request(settings), span)
    node_attempt = with_nodes(attempt, [node])
    for label in dict.fromkeys(labels):
        unselected = LokiStream(name="any", kind="node", node_label=(label,), line_regex=".+".join(words))
        if any(reader.samples(JobQueries(unselected, node_attempt), 1)):
            return True
    return False
