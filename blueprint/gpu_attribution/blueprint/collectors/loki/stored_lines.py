"""Tells a stored line that Loki has since dropped from one that a new selector excludes, such as another cluster's."""

import re
import time
from collections.abc import Sequence

from gpu_attribution.blueprint.collectors.loki.client import LokiClient, PagedReader, TimeSpan, standalone_request
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.collectors.loki.times import HOUR, nanoseconds
from gpu_attribution.blueprint.core.connectors import Attempt, with_nodes
from gpu_attribution.blueprint.core.settings.loki import LokiSettings, LokiStream
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.stored_evidence import StoredEvidence
from gpu_attribution.rules.parsers.prefixes import split_system_prefix

_WORDS_COMPARED = 12
# A shipper stamps a line by its node's clock, which may be wrong.
_MARGIN = HOUR // 2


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
    answering = {_stream_name(source) for source in sources if not source.endswith("+further")} - {None}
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
    reader = PagedReader(LokiClient(settings), standalone_request(settings), span, first_slice=span.end - span.start)
    node_attempt = with_nodes(attempt, [node])
    for label in dict.fromkeys(labels):
        unselected = LokiStream(name="any", kind="node", node_label=(label,), line_regex=".+".join(words))
        if any(reader.samples(JobQueries(unselected, node_attempt), 1)):
            return True
    return False
