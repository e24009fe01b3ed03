"""Searches Loki's node streams beyond a job's window: for the second look, and to measure the nodes' clocks."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from statistics import median

from gpu_attribution.blueprint.collectors import search_patterns
from gpu_attribution.blueprint.collectors.loki.client import LokiClient, LokiEntry, PagedReader, TimeSpan
from gpu_attribution.blueprint.collectors.loki.lines import unwrap
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.collectors.loki.times import HOUR, SECOND, nanoseconds
from gpu_attribution.blueprint.core import logql
from gpu_attribution.blueprint.core.connectors import Request, with_nodes
from gpu_attribution.blueprint.core.settings.loki import LokiStream
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.correlate.tolerances import MAX_ZONE_DIFFERENCE
from gpu_attribution.engine.model.signature_search import match_line
from gpu_attribution.engine.text.clock import OFFSETS
from gpu_attribution.engine.text.prefix import Prefixes

_HOURS_BACK = 24
_HOURS_AHEAD = 15
_SAMPLE_LINES = 2000
_MAX_LAUNCH_LINES = 50_000
# The longest time from a job's start to its launch on a node.
_MAX_LAUNCH_SECONDS = 180
# The latest lines are kept, so that no fault is given without the boot that ended it.
_MAX_EARLIER_LINES = 5000
_MAX_LATER_LINES = 1000
_FLAG = "(?i)"


def earlier_lines(
    client: LokiClient, request: Request, stream: LokiStream, before: int, ruleset: Ruleset
) -> tuple[list[LokiEntry], PagedReader]:
    """The lines that begin or end a lasting fault, newest first, back to each node's last boot."""
    job = JobQueries(stream, request.attempt)
    boots = [signature for signature in ruleset.signatures if "boot" in signature.tags]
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


def measure_clock_offsets(
    client: LokiClient, stream: LokiStream, request: Request, prefixes: Prefixes
) -> Iterator[tuple[str, float]]:
    """Yields by how many seconds each node's own dates are ahead of Loki's stamps, and those stamps ahead of now."""
    job, now = JobQueries(stream, request.attempt), time.time_ns()
    differences: defaultdict[str, list[float]] = defaultdict(list)
    latest: dict[str, int] = {}
    for query in job:
        period = now - _HOURS_BACK * HOUR, now + _HOURS_AHEAD * HOUR
        for entry in client.query(request, query, *period, direction="backward", limit=_SAMPLE_LINES).entries:
            if node := job.node_of(entry):
                latest[node] = max(latest.get(node, 0), entry.time)
                text = unwrap(entry.line, stream.message_keys).text
                if stated := prefixes.time_of(text.encode(errors="replace")):
                    differences[node].append(stated - entry.time / SECOND)
    yield from ((f"loki/{stream.name}/{node}", median(each)) for node, each in differences.items())
    yield from ((f"loki/{stream.name}/{node}", (last - now) / SECOND) for node, last in latest.items() if last > now)


def measure_launch_offsets(client: LokiClient, stream: LokiStream, request: Request) -> dict[str, float]:
    """For each node that seems to have launched the job while it was not running: how long after its start."""
    pattern = search_patterns.launch_pattern(request.attempt)
    if not pattern:
        return {}
    job, start, end = JobQueries(stream, request.attempt), nanoseconds(request.start), nanoseconds(request.end)
    span = TimeSpan(start - _HOURS_AHEAD * HOUR, start + _HOURS_AHEAD * HOUR)
    reader = PagedReader(client, request, span)
    launches: defaultdict[str, list[int]] = defaultdict(list)
    for entry in islice(reader.newest_first(job.queries(line_regex=pattern)), _MAX_LAUNCH_LINES):
        if node := job.node_of(entry):
            launches[node].append(entry.time)
    if reader.failure:
        raise reader.failure
    outside = {node: min(own) for node, own in launches.items() if not any(start <= each <= end for each in own)}
    return {node: (first - start) / SECOND for node, first in outside.items()}


def find_zone_errors(client: LokiClient, stream: LokiStream, request: Request) -> dict[str, int]:
    """By how many seconds Loki's stamps are ahead, for each node whose dates a shipper read in the wrong zone."""
    errors: dict[str, int] = {}
    for node, offset in measure_launch_offsets(client, stream, request).items():
        for zone in OFFSETS:
            if zone and abs(offset - zone) <= _MAX_LAUNCH_SECONDS:
                errors[node] = zone
    return errors
