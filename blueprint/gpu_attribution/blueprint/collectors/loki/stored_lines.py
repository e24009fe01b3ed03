"""Tells a kept line that Loki has since dropped from one that a new selector excludes, such as another cluster's."""

import re
import time
from dataclasses import replace

from gpu_attribution.blueprint.collectors.loki.client import LokiClient, standalone_request
from gpu_attribution.blueprint.collectors.loki.paging import PagedReader, TimeSpan
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.collectors.loki.times import HOUR, nanoseconds
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.settings.loki import LokiSettings, LokiStream
from gpu_attribution.rules.parsers.prefixes import split_system_prefix

_WORDS_COMPARED = 12
# A shipper stamps a line by its node's clock, which may be wrong.
_MARGIN = HOUR // 2


def is_excluded(settings: LokiSettings, attempt: Attempt, node: str, quote: str) -> bool:
    """Whether Loki still holds a node's line from the job's time. Ask only about one that no stream gave."""
    workload = attempt.workload
    # Only words are compared, because Loki may hold the line as JSON, with its punctuation escaped.
    words = re.findall(r"[A-Za-z0-9]+", split_system_prefix(quote)[1])[:_WORDS_COMPARED]
    labels = [
        label
        for stream in settings.streams
        for label in stream.node_label
        if stream.kind == "node" and label not in stream.structured_metadata
    ]
    if not (words and workload.start):
        return False
    span = TimeSpan(
        nanoseconds(workload.start) - _MARGIN, nanoseconds(workload.end) + _MARGIN if workload.end else time.time_ns()
    )
    reading = PagedReader(LokiClient(settings), standalone_request(settings), span, first_slice=span.end - span.start)
    of_node = replace(attempt, workload=replace(workload, nodes=(node,)))
    for label in dict.fromkeys(labels):
        unselected = LokiStream(name="any", kind="node", node_label=(label,), line_regex=".+".join(words))
        if any(reading.samples(JobQueries(unselected, of_node), 1)):
            return True
    return False
