"""The second look at a node's stream: the few lines that matter from before and after the job's window."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from operator import attrgetter

from gpu_attribution.blueprint.collectors import search_patterns
from gpu_attribution.blueprint.collectors.loki.client import LokiClient, LokiEntry
from gpu_attribution.blueprint.collectors.loki.paging import PagedReader, TimeSpan
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.collectors.loki.times import HOUR, SECOND
from gpu_attribution.blueprint.core import logql
from gpu_attribution.blueprint.core.connectors import Request
from gpu_attribution.blueprint.core.settings.loki import LokiStream
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.signature_search import match_line

# The latest are kept, so no fault is ever given without the boot that ended it.
_MOST_EARLIER_LINES = 5000
_MOST_LATER_LINES = 1000
_CASELESS = "(?i)"


def earlier_lines(
    client: LokiClient, request: Request, stream: LokiStream, before: int, ruleset: Ruleset
) -> tuple[list[LokiEntry], PagedReader]:
    """Those that begin or end a lasting fault, newest first, back to each node's last boot."""
    job, boots = JobQueries(stream, request.attempt), search_patterns.boots(ruleset)
    # Not with the stream's own filter, which could pass a fault and drop the boot after it.
    queries = job.queries(line_regex=_any_of(search_patterns.condition_triggers(ruleset)))
    span = TimeSpan(before - search_patterns.LOOK_BACK_SECONDS * SECOND, before)
    reading = PagedReader(client, request, span, first_slice=3 * HOUR)
    found, unbooted = [], set(request.workload.nodes)
    for entry in islice(reading.newest_first(queries), _MOST_EARLIER_LINES):
        if (node := job.node_of(entry)) in unbooted:
            found.append(entry)
            if match_line(boots, entry.line.encode(errors="replace")):
                unbooted.remove(node)
        if not unbooted:
            break
    # A partial answer may lack the boot after a fault.
    return [entry for entry in found if entry.time >= reading.complete_from and not reading.warnings], reading


def later_lines(
    client: LokiClient, request: Request, stream: LokiStream, after: int, quiet: Collection[str]
) -> tuple[list[LokiEntry], PagedReader]:
    """A line of each quiet node from after the window, newest first. It shows that the node's log is not late."""
    span = TimeSpan(after, max(after, min(time.time_ns(), after + search_patterns.WIDEST_ZONE_GAP * SECOND)))
    reading = PagedReader(client, request, span, first_slice=span.end - span.start)
    found: dict[str, LokiEntry] = {}
    # A talkative node may fill an answer, so the rest are asked for again.
    while nodes := tuple(node for node in request.workload.nodes if node in quiet and node not in found):
        job = JobQueries(stream, replace(request.attempt, workload=replace(request.workload, nodes=nodes)))
        if not (
            more := {node: each for each in reading.samples(job, _MOST_LATER_LINES) if (node := job.node_of(each))}
        ):
            break
        found |= more
    return sorted(found.values(), key=attrgetter("time"), reverse=True), reading


def _any_of(triggers: Sequence[str]) -> str:
    flagged = (f"(?i:{each.removeprefix(_CASELESS)})" if each.startswith(_CASELESS) else each for each in triggers)
    return logql.check_line_regex("|".join(flagged))
