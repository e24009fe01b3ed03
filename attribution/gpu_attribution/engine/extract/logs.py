"""Reads whole logs: tells each one's format, scans it, and gathers what all of them hold."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import ceil

from gpu_attribution.engine.extract.artifacts import ArtifactLoader
from gpu_attribution.engine.extract.fork import run_in_fork
from gpu_attribution.engine.extract.lines import MAX_QUOTE_BYTES, LineReader
from gpu_attribution.engine.extract.metrics.events import MetricReader
from gpu_attribution.engine.extract.printouts import PrintoutCollector
from gpu_attribution.engine.extract.progress.sampling import SampleBudget
from gpu_attribution.engine.extract.scanner import Scanner
from gpu_attribution.engine.extract.stamps import job_log_stretches
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.artifacts import Artifact
from gpu_attribution.engine.model.definitions import LogFormat
from gpu_attribution.engine.model.events import Event, Occurrence, Progress, Source
from gpu_attribution.engine.model.extraction_rules import ExtractionRules
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.engine.model.inputs import Observation, Scope, Tuning
from gpu_attribution.engine.model.signature_search import match_line
from gpu_attribution.engine.text.chunks import CONTEXT_BYTES, line_at, split_into_chunks
from gpu_attribution.engine.text.clock import Clock, parse_zone
from gpu_attribution.engine.text.patterns import MASK_DIGITS, compiled
from gpu_attribution.engine.text.prefix import Prefixes
from gpu_attribution.engine.text.reading import PeekableStream, join_lines, peek_head, read_blocks, split_lines
from gpu_attribution.engine.text.wording import printable

_LINES_SNIFFED = 20
_UNKNOWN_LINES_KEPT = 5
_MOST_ERROR_LINES_TRIED = 200
# Of a job's log, to tell its zone by.
_DATED_LINES_TRIED, _DATED_LINES_KEPT = 64, 18


@dataclass
class Extraction:
    sources: list[Source] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    # The last error-like lines of each log that no signature knew.
    unknown_lines: list[tuple[Source, Occurrence]] = field(default_factory=list)
    artifacts: list[Artifact[object]] = field(default_factory=list)


class Extractor:
    def __init__(self, ruleset: ExtractionRules, scope: Scope, tuning: Tuning | None = None) -> None:
        bounds = [time.timestamp() for time in (scope.workload.start, scope.workload.end) if time]
        self._near = sum(bounds) / len(bounds) if bounds else None
        self._readers: dict[str | None, LineReader] = {}
        self._artifacts = ArtifactLoader(ruleset.artifact_readers)
        self._series = SampleBudget()
        self._ruleset = ruleset
        self._scope = scope
        self._tuning = tuning or Tuning()

    def extract(self, observations: Iterable[Observation], shares: Sequence[Iterator[Observation]] = ()) -> Extraction:
        """The result does not depend on the order of the observations.

        Each of `shares` is read by another process meanwhile. It must open its own files, and hold no series.
        """
        metrics = MetricReader(self._ruleset, self._scope)
        with ExitStack() as helpers:
            results = [helpers.enter_context(run_in_fork(partial(self._help, share, metrics))) for share in shares]
            read = [self._read(each, metrics) for each in observations]
            for share, result in zip(shares, results, strict=True):
                if helped := result():
                    read += helped[0]
                    self._series.merge(helped[1])
                else:  # whatever error stopped the helper is then raised here
                    read += [self._read(each, metrics) for each in share]
        logs = sorted((each for each in read if each.sources), key=lambda log: log.sources[0].sort_key)
        return Extraction(
            [source for log in logs for source in log.sources],
            [*(event for log in logs for event in log.events), *metrics.events()],
            [mark for log in logs for mark in log.progress],
            [line for log in logs for line in log.unknown_lines],
            sorted((artifact for each in read for artifact in each.artifacts), key=lambda each: each.source.sort_key),
        )

    def _help(self, share: Iterator[Observation], metrics: MetricReader) -> tuple[list[Extraction], SampleBudget]:
        self._tuning = self._tuning._replace(max_search_threads=0)
        return [self._read(each, metrics) for each in share], self._series

    def _read(self, observation: Observation, metrics: MetricReader) -> Extraction:
        source = Source(
            name=printable(observation.source),
            log=printable(observation.log or observation.source),
            part=observation.part,
            depth=observation.depth,
            collector=observation.collector,
            first_line=observation.first_line,
            stated_node=observation.node,
            stated_rank=observation.rank,
            uncertain=observation.uncertain,
            shared=observation.shared,
            zone=parse_zone(observation.timezone) if observation.timezone else self._scope.timezone,
            zone_stated=bool(observation.timezone) or self._scope.timezone_stated,
        )
        if observation.kind == "series":
            metrics.read(observation.stream, source)
            return Extraction([source])
        stream = PeekableStream(observation.stream.read)
        if artifact := self._artifacts.read(stream, source):
            return Extraction(artifacts=[artifact])
        reader = self._reader_in(observation.timezone)
        blocks = read_blocks(stream, source, self._tuning.chunk_bytes)
        head, blocks = peek_head(self._identify(source, blocks, reader.prefixes))
        picker = PrintoutCollector(source, self._ruleset.printout_readers, reader)
        with self._series.samplers_for(source) as samplers:
            scanner = Scanner(source, reader, self._scope, self._tuning, samplers, picker)
            scanner.scan(split_into_chunks(blocks))
        tail = scanner.tail[-CONTEXT_BYTES:]
        opening, ending = Surroundings(head, reader.prefixes), Surroundings(tail, reader.prefixes)
        source.first_time, source.last_time = opening.time_after(0), ending.time_before(len(tail))
        lines = self._unknown_lines(tail, source.lines_read, reader)
        unknown = [(source, at) for at in lines if not picker.covers(at.line)]
        events, progress = scanner.finish()
        if source.log_class == "job":
            dated = [Occurrence(1, line) for line in opening.dated_lines()]
            dated += [mark.at for mark in progress[-_DATED_LINES_KEPT:]]
            dated += _one_for_each_minute(events[:_DATED_LINES_TRIED] + events[-_DATED_LINES_TRIED:])
            dated += [Occurrence(source.lines_read, line) for line in ending.dated_lines()]
            source.stretches = job_log_stretches(dated, reader.prefixes)
        events, printouts = picker.finish(events, has_more=bool(progress or unknown))
        if observation.rank is not None:
            for event in (event for event in events if event.rank is None and event.signature.log == "job"):
                event.rank = observation.rank
        return Extraction([source], events, progress, unknown, printouts)

    def _reader_in(self, zone: str | None) -> LineReader:
        if zone not in self._readers:
            clock = Clock(parse_zone(zone) if zone else self._scope.timezone, self._near)
            self._readers[zone] = LineReader(self._ruleset, clock)
        return self._readers[zone]

    def _identify(self, source: Source, blocks: Iterator[bytes], prefixes: Prefixes) -> Iterator[bytes]:
        head, blocks = peek_head(blocks)
        lines = _first_lines(head)
        if log_format := next((each for each in self._ruleset.formats if _fits(each, head, lines)), None):
            source.format, source.log_class = log_format.name, log_format.log
            if log_format.unwrap:
                plain = join_lines(log_format.unwrap(split_lines(blocks)), self._tuning.chunk_bytes)
                head, blocks = peek_head(plain)
                lines = _first_lines(head)
        if source.log_class == "node":
            hosts = [line[span] for line in lines if (span := prefixes.layout(line).origin.get("node"))]
            if 2 * len(hosts) >= len(lines):
                source.hosts = frozenset(host.decode(errors="replace") for host in set(hosts))
        return self._noting_hosts(source, blocks, head) if len(source.hosts) > 1 else blocks

    def _noting_hosts(self, source: Source, blocks: Iterator[bytes], head: bytes) -> Iterator[bytes]:
        """A central log's first lines name only a few of its hosts. The search ends when all the job's are found."""
        readers = (compiled(f"^{each.pattern}") for each in self._ruleset.prefix_parts if "<node>" in each.pattern)
        reader = max(readers, key=lambda pattern: len(pattern.findall(head)))
        allocation, unheard = Hosts(self._scope.workload.nodes), set(self._scope.workload.nodes)
        unfinished = b""
        for block in blocks:
            lines, _, unfinished = (unfinished[:MAX_QUOTE_BYTES] + block).rpartition(b"\n") if unheard else (b"",) * 3
            names = {match["node"] for match in reader.finditer(lines)}
            found = unheard.intersection(allocation.allocated(name.decode(errors="replace")) for name in names if name)
            unheard -= found
            source.nodes_seen |= found
            yield block

    def _unknown_lines(self, tail: bytes, last_line: int, reader: LineReader) -> list[Occurrence]:
        hits = [end - 1 for end in reader.matcher.error_words.ends(tail)]
        unknown: dict[bytes, tuple[int, int]] = {}
        for position in reversed(hits[-_MOST_ERROR_LINES_TRIED:]):
            start, end = line_at(tail, position)
            line = tail[start:end]
            routine = compiled(self._ruleset.not_an_error).search(line[:MAX_QUOTE_BYTES])
            if not routine and not match_line(reader.matcher.triggered(line), line):
                unknown.setdefault(line[:MAX_QUOTE_BYTES].translate(MASK_DIGITS, b"0"), (start, end))
            if len(unknown) == _UNKNOWN_LINES_KEPT:
                break
        around = Surroundings(tail, reader.prefixes)
        return [
            reader.locate(tail[start:end], last_line + 1 - tail.count(b"\n", start), (start, end), around)
            for start, end in sorted(unknown.values())
        ]


def _one_for_each_minute(events: list[Event]) -> list[Occurrence]:
    lines = {at.time // 60: at for event in events for at in (event.first, event.last) if at.time is not None}
    return list(lines.values())[-_DATED_LINES_KEPT:]


def _first_lines(head: bytes) -> list[bytes]:
    return list(islice(filter(bytes.strip, head.split(b"\n", 10 * _LINES_SNIFFED)), _LINES_SNIFFED))


def _fits(log_format: LogFormat, head: bytes, lines: list[bytes]) -> bool:
    pattern = compiled(log_format.pattern)
    if log_format.share == 0:
        return bool(pattern.match(head))
    if not any(map(pattern.match, lines[:4])):
        return False
    needed = ceil(log_format.share * len(lines))
    return len(list(islice(filter(pattern.match, lines), needed))) == needed
