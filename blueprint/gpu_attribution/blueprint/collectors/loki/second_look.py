"""The second look at a node's stream: the few lines that matter from before and after the job's window."""

import time
from collections.abc import Collection, Sequence
from itertools import islice
from operator import attrgetter

from gpu_attribution.blueprint.collectors import search_patterns
from gpu_attribution.blueprint.collectors.loki.client import LokiClient, LokiEntry, PagedReader, TimeSpan
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.collectors.loki.times import HOUR, SECOND
from gpu_attribution.blueprint.core import logql
from gpu_attribution.blueprint.core.connectors import Request, with_nodes
from gpu_attribution.blueprint.core.settings.loki import LokiStream
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.correlate.tolerances import MAX_ZONE_DIFFERENCE
from gpu_attribution.engine.model.signature_search import match_line

# The latest lines are kept, so that no fault is given without the boot that ended it.
_MAX_EARLIER_LINES = 5000
_MAX_LATER_LINES = 1000
_FLAG = "(?i)"


def earlier_lines(
    client: LokiClient, request: Request, stream: LokiStream, before: int, ruleset: Ruleset
) -> tuple[list[LokiEntry], PagedReader]:
    """The lines that begin or end a lasting fault, newest first, back to each node's last boot."""
    job, boots = JobQueries(stream, request.attempt), search_patterns.boot_signatures(ruleset)
    # The stream's own filter is replaced, since it could pass a fault and drop the boot after it.
    queries = job.queries(line_regex=_any_of(search_patterns.condition_triggers(ruleset)))
    span = TimeSpan(before - search_patterns.LOOK_BACK_SECONDS * SECOND, before)
    reader = PagedReader(client, request, span, first_slice=3 * HOUR)
    found, without_boot = [], set(request.workload.nodes)
    for entry in islice(reader.newest_first(queries), _MAX_EARLIER_LINES):
        if (node := job.node_of(entry)) in without_boot:
            found.append(entry)
            if match_line(boots, entry.line.encode(errors="replace")):
                without_boot.remove(node)
        if not without_boot:
            break
    # After a partial answer no lines are used, since it may lack the boot that ended a fault.
    return [entry for entry in found if entry.time >= reader.complete_from and not reader.warnings], reader


def later_lines(
    client: LokiClient, request: Request, stream: LokiStream, after: int, quiet: Collection[str]
) -> tuple[list[LokiEntry], PagedReader]:
    """One line of each quiet node from after the window, newest first. It shows that the node's log is not late."""
    span = TimeSpan(after, max(after, min(time.time_ns(), after + MAX_ZONE_DIFFERENCE * SECOND)))
    reader = PagedReader(client, request, span)
    found: dict[str, LokiEntry] = {}
    # A verbose node may fill an answer, so the query is repeated for the nodes that are left.
    while nodes := tuple(node for node in request.workload.nodes if node in quiet and node not in found):
        job = JobQueries(stream, with_nodes(request.attempt, nodes))
        more = {node: entry for entry in reader.samples(job, _MAX_LATER_LINES) if (node := job.node_of(entry))}
        if not more:
            break
        found |= more
    return sorted(found.values(), key=attrgetter("time"), reverse=True), reader


def _any_of(triggers: Sequence[str]) -> str:
    """Joins regexes, limiting each one's ignore-case flag to itself."""
    flagged = (f"(?i:{each.removeprefix(_FLAG)})" if each.startswith(_FLAG) else each for each in triggers)
    return logql.check_line_regex("|".join(flagged))
