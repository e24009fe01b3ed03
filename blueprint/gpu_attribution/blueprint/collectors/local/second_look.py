"""The second look at node logs: all of each file, and the older files, where the first read only the job's days."""

import contextlib
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpu_attribution.blueprint.collectors import clusters, search_patterns
from gpu_attribution.blueprint.collectors.local.central_log import CentralLog
from gpu_attribution.blueprint.collectors.local.dated_log import DatedLog
from gpu_attribution.blueprint.collectors.local.reader import SMALL_FILE_BYTES, FileReader
from gpu_attribution.blueprint.collectors.search_patterns import LOOK_BACK_SECONDS, WIDEST_ZONE_GAP
from gpu_attribution.blueprint.core.connectors import Question, Request
from gpu_attribution.blueprint.core.path_templates import PathMatch
from gpu_attribution.blueprint.evidence.files.streams import describe_error
from gpu_attribution.blueprint.evidence.spool import Segment, Spool
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.conclude.coverage import report_late_logs
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.text.finder import Finder

_LARGEST_BLOCK, _SMALLEST_BLOCK = 2**19, 2**16
_BLOCKS_IN_A_FILE = 64
_MOST_NOTES = 20
# Signatures also read the lines around their own, such as a call trace.
_CONTEXT = 4096
# Of one log. The last are kept, so no fault is ever given without the boot that ended it.
_MOST_CONDITION_LINES = 2000

Span = tuple[int, int]

Blocks = Iterable[tuple[int, bytes]]


class Wanted(NamedTuple):
    since: float
    until: float
    # Whether a line that begins or ends a lasting fault is wanted from before `since`.
    of_earlier: Callable[[bytes], bool] | None


class FaultSearch:
    def __init__(self, ruleset: Ruleset) -> None:
        def finder(triggers: Sequence[str]) -> Finder:
            return Finder(list(enumerate(triggers)), 0, ruleset.cache_folder)

        self._known = finder(search_patterns.system_triggers(ruleset))
        self._conditions = finder(search_patterns.condition_triggers(ruleset))

    def spans(self, log: DatedLog, blocks: Blocks, wanted: Wanted) -> list[Span]:
        """Whole lines, in order."""
        current: list[Span] = []
        earlier: deque[Span] = deque(maxlen=_MOST_CONDITION_LINES)
        marks: list[Span] = []
        for offset, block in blocks:
            marks.append((offset, offset + (block.find(b"\n") + 1 or len(block))))
            for start, end, dated in self._dated_hits(log, block):
                line = block[start : block.find(b"\n", start) + 1 or len(block)]
                if wanted.since <= dated <= wanted.until:
                    found: list[Span] | deque[Span] = current
                elif wanted.of_earlier and wanted.of_earlier(line) and self._conditions.finds(line):
                    found = earlier
                else:
                    continue
                low = block.rfind(b"\n", 0, max(0, start - _CONTEXT)) + 1
                found.append((offset + low, offset + (block.find(b"\n", end + _CONTEXT) + 1 or len(block))))
        # The dates in between show the engine where a year turns, in a log that prints none.
        return merge_spans([*current, *earlier, *marks]) if current or earlier else []

    def _dated_hits(self, log: DatedLog, block: bytes) -> Iterator[tuple[int, int, float]]:
        """Each line that a signature may know. One from before the clock was set extends to the next dated line."""
        done, dated = 0, None
        for position in self._known.ends(block):
            if position <= done:
                continue
            start, done = block.rfind(b"\n", 0, position - 1) + 1, block.find(b"\n", position - 1) + 1 or len(block)
            if dated is None or dated.end <= start:
                dated = log.first_dated_in(block, start)
            # With no date left in the block, only a line that begins or ends a lasting fault can be wanted.
            yield (start, dated.end, dated.time) if dated else (start, done, float("-inf"))


@dataclass
class _File:
    match: PathMatch
    inode: int
    # Of its text, unpacked: what the first look read, and what this one adds.
    usual: Span
    added: list[Span]


class _OutOfTime(Exception):
    pass


class SecondLook:
    def __init__(
        self, reading: FileReader, search: FaultSearch, request: Request, question: Question, domains: clusters.Domains
    ) -> None:
        self._reading, self._search, self._domains = reading, search, domains
        self._request, self._question = request, question
        self._central = CentralLog(request.workload.nodes, reading.prefixes_in(request.timezone))
        # The other half is for copying out what was found.
        self._search_until = time.monotonic() + request.seconds_left() / 2

    def run(self, matches: Iterable[PathMatch]) -> Iterator[Observation | Coverage]:
        files: list[_File] = []
        unsearched: list[str] = []
        # The latest first, and none after one that fails: a fault must not be found without the boot that ended it.
        for match in self._latest_first(matches):
            try:
                self._look_into(match, files, earlier=bool(self._question.earlier) and not unsearched)
            except _OutOfTime:
                unsearched.append(match.path)
            except OSError as error:
                unsearched.append(match.path)
                if len(unsearched) <= _MOST_NOTES:
                    yield Coverage(collector="", status="error", source=match.path, error=describe_error(error))
        if unsearched and time.monotonic() > self._search_until:
            why = f"this and {len(unsearched) - 1:,} more were not searched beyond the job's days (files.timeout)"
            yield Coverage(collector="", status="empty", source=unsearched[0], error=why)

        yield from self._without_other_clusters(files)

    def _without_other_clusters(self, files: Sequence[_File]) -> Iterator[Observation | Coverage]:
        central, spool = self._central, Spool()
        origins = {name: central.origin_of(name) for name in (*central.latest, *central.full_names)}
        refused = clusters.find_exclusions(set(origins.values()), self._request.workload, self._domains, "")
        foreign = {name for name, origin in origins.items() if origin in refused}
        mixed = {None, *(origin.node for origin in refused)} if refused else set()
        for file in files:
            if file.added or file.match.node in mixed:
                yield from self._copy(file, partial(central.without, foreign), spool)
        for path in [file.match.path for file in files if file.match.node in mixed][:_MOST_NOTES]:
            yield from clusters.exclusion_coverage(refused.values(), path)
        # The engine sees how far a whole log reaches, but not how far one host's lines in it do.
        reaches: dict[str, float | None] = {}
        for name in sorted(central.latest, key=lambda name: (name not in foreign, central.latest[name])):
            reaches[origins[name].node] = None if name in foreign else central.latest[name] or float("inf")
        late = {node: reach for node, reach in reaches.items() if (reach or 0) < int(self._question.failed_at)}
        yield from report_late_logs(late, source="files.node_logs")

    def _latest_first(self, matches: Iterable[PathMatch]) -> list[PathMatch]:
        oldest = self._request.start.timestamp() - (LOOK_BACK_SECONDS if self._question.earlier else WIDEST_ZONE_GAP)
        found: dict[tuple[int, int], tuple[float, PathMatch]] = {}
        for match in matches:
            with contextlib.suppress(OSError, ValueError):
                status = os.stat(match.path)  # noqa: PTH116
                if status.st_mtime >= oldest and not stat.S_ISDIR(status.st_mode):
                    found.setdefault((status.st_dev, status.st_ino), (status.st_mtime, match))
        return [match for _, match in sorted(found.values(), key=lambda each: -each[0])]

    def _look_into(self, match: PathMatch, files: list[_File], *, earlier: bool) -> None:
        with self._reading.open(match.path) as (log, status):
            usual = usual_span(self._request, log, status.st_mtime)
            whole = usual == (0, log.size)
            file = _File(match, status.st_ino, (0, 2**63) if whole else usual or (0, 0), [])
            files.append(file)
            read_hosts = self._central.read_of_one_node if match.node else self._central.read
            for _, block in _blocks(log, [file.usual]) if usual else ():
                self._request.seconds_left()
                read_hosts([block])
            since, until = days_around(self._request)
            earlier = earlier and (match.node is None or match.node in self._question.earlier)
            if whole or not (earlier or status.st_mtime >= since):
                return
            of_earlier = (lambda _: True) if match.node else self._central.names_a_node
            rest = self._in_time(_blocks(log, [(0, file.usual[0]), (file.usual[1], 2**63)]))
            # In a file without dates, nothing would show the engine that an old fault is old.
            wanted = Wanted(since, until, of_earlier if earlier and log.has_dates else None)
            file.added = self._search.spans(log, rest, wanted)
            if file.added:
                read_hosts(_text(log, file.added))

    def _in_time(self, blocks: Blocks) -> Blocks:
        for each in blocks:
            if time.monotonic() > self._search_until:
                raise _OutOfTime
            yield each

    def _copy(self, file: _File, cleaned: Callable[[bytes], bytes], spool: Spool) -> Iterator[Observation]:
        if not (spans := merge_spans([file.usual, *file.added])):
            return
        with self._reading.open(file.match.path) as (log, status):
            _require_same(file, status)
            segments: list[Segment] = []
            first_line = 1
            for text in map(cleaned, _text(log, spans)):
                # The engine tells a log's format by its first lines, so they must not be empty.
                kept = text if segments else text.lstrip(b"\n")
                first_line += len(text) - len(kept)
                segments += [spool.add(kept)] if kept else []
        source, node = file.match.path, file.match.node
        yield Observation(source=source, stream=spool.stream(segments), node=node, first_line=first_line)


def days_around(request: Request) -> tuple[float, float]:
    """A log may be in any zone. A node's earlier faults are also findings, and some rules count them."""
    return request.start.timestamp() - WIDEST_ZONE_GAP, request.end.timestamp() + WIDEST_ZONE_GAP


def usual_span(request: Request, log: DatedLog, modified: float) -> Span | None:
    """What the first look reads of a node's log: where the days around the job lie if its dates are in order."""
    since, until = days_around(request)
    if modified < since:
        return None
    if log.size <= SMALL_FILE_BYTES:
        return 0, log.size
    if log.is_packed:
        first = log.first_dated_in(next(log.unpacked_blocks(_SMALLEST_BLOCK), (0, b""))[1], 0)
        return None if first and first.time > until else (0, log.size)
    before, after = log.gap_at(since).before, log.gap_at(until).after
    start = before.start if before else 0
    return start, after.end if after and after.end > start else log.size


def _require_same(file: _File, status: os.stat_result) -> None:
    if status.st_ino != file.inode:
        raise OSError(f"{file.match.path} was replaced while it was being read")


def _text(log: DatedLog, spans: Sequence[Span]) -> Iterator[bytes]:
    return keep_spans(_blocks(log, [(0, spans[-1][1])]), spans)


def _blocks(log: DatedLog, spans: Sequence[Span]) -> Blocks:
    """A packed log is taken whole, as the first look takes all or none of it."""
    size = min(_LARGEST_BLOCK, max(_SMALLEST_BLOCK, log.size // _BLOCKS_IN_A_FILE))
    if log.is_packed:
        return log.unpacked_blocks(size)
    return (block for start, end in spans for block in log.blocks(start, min(end, log.size), size))


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return joined


def keep_spans(blocks: Blocks, spans: Sequence[Span]) -> Iterator[bytes]:
    """The lines between the spans are left empty, so that the rest keep their numbers."""
    ahead = deque(spans)
    for offset, block in blocks:
        done = 0
        while ahead and (start := max(0, ahead[0][0] - offset)) < len(block):
            end = ahead[0][1] - offset
            yield b"\n" * block.count(b"\n", done, start) + block[start : max(0, end)]
            done = max(0, end)
            if end > len(block):
                break
            ahead.popleft()
        if not ahead:
            return
        yield b"\n" * block.count(b"\n", done)
