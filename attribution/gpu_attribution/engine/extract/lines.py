"""Reads one candidate line into events."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from gpu_attribution.engine.extract.matcher import matcher_for
from gpu_attribution.engine.extract.reports import Form, Reports, Wording, as_mention, as_unclear, is_continuation
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.extraction_rules import ExtractionRules
from gpu_attribution.engine.model.signature_search import SEARCH_WINDOW_BYTES, match_line, search
from gpu_attribution.engine.text.clock import Clock
from gpu_attribution.engine.text.patterns import MASK_DIGITS, MAX_CACHED_SHAPES
from gpu_attribution.engine.text.prefix import Layout, Prefixes
from gpu_attribution.engine.text.wording import to_ranges

# A signature with this tag closes an attempt: what follows it in the log never folds with what came before.
ENDS_ATTEMPT = "ends-attempt"
MAX_QUOTE_BYTES = 2000
_LONGEST_FIELD = 300
# A long line with more triggers than this costs as much as a thousand others.
CROWDED = 256
_IDENTIFYING_FIELDS = ("node", "rank", "task", "device", "time")
_MASK_DIGITS = str.maketrans("123456789", "0" * 9)
_DIGITS = re.compile(rb"\d+")
_NUMBERS = re.compile(r"\b\w*?\d\w*")

Captured = Mapping[str, bytes]
_NOTHING: Captured = {}
# A line's events, each with what sets it apart from similar ones.
Found = Sequence[tuple[Event, Hashable]]


class Match(NamedTuple):
    signature: Signature
    start: int
    groups: dict[str, slice]
    # Of the speaker's fields and those groups: the ones that every line of the shape has alike, and where the rest lie.
    alike: dict[str, str]
    varying: list[tuple[str, slice]]
    wording: Wording
    # How the line states the fault, once the kind of log is known.
    form: Form = "report"


@dataclass(eq=False, slots=True)
class Plan:
    """What is known of every line of one shape, that is, with the same text but for its digits."""

    signatures: list[Signature]
    layout: Layout
    # The parts in which two such lines must agree to be repeats.
    identity: list[slice]
    # False where equal lines can mean different things, by what they take from other lines.
    repeatable: bool
    ends_attempt: bool
    # Where no digit can change a match: each signature that matches, with where it begins and where its groups lie.
    matches: list[Match] | None
    # Those of them that count, by the format of the log.
    counted: dict[str, list[Match]] = field(default_factory=dict)


class LineReader:
    def __init__(self, ruleset: ExtractionRules, clock: Clock) -> None:
        self.ruleset = ruleset
        self.matcher = matcher_for(ruleset)
        self.prefixes = Prefixes(ruleset, clock)
        self._reports = Reports(ruleset, self.prefixes)
        self.plans: dict[bytes, Plan] = {}
        self.crowded_lines = 0

    def plan(self, line: bytes) -> Plan:
        return self.plans.get(line.translate(MASK_DIGITS)) or self._learn(line)

    def _learn(self, line: bytes) -> Plan:
        self.crowded_lines += len(line) > SEARCH_WINDOW_BYTES and len(self.matcher.events.ends(line)) > CROWDED
        layout = self.prefixes.layout(line)
        spans = [span for name, span in layout.origin.items() if name != "pid"]
        triggered = self.matcher.triggered(line)
        # These may match other lines of this shape, or mean something else there.
        signatures = [signature for signature in triggered if signature.tests_digits or signature.decoder]
        spans += _all_but(layout.stamp, layout.uptime) if signatures else []
        varying = {signature.id for signature in signatures}
        decided, hits = False, []
        for hit in self._matches([each for each in triggered if each.id not in varying], line, layout):
            signature, is_fact = hit.signature, hit.signature.role == "fact"
            if not decided or is_fact:
                decided = decided or (not is_fact and not signature.has_conditions and hit.wording.is_plain)
                hits.append(hit)
                names = {*_IDENTIFYING_FIELDS, *signature.key} - {"message"}
                spans += [span for name, span in hit.groups.items() if name in names]
                spans += [layout.origin[name] for name in signature.key if name in layout.origin]
        signatures += [hit.signature for hit in hits]
        if any(signature.tests_digits for signature in signatures):
            matches = None
        else:
            matches = self._matches(signatures, line, layout) if varying else hits
        plan = Plan(
            signatures,
            layout,
            identity=_digits_within(spans, line),
            repeatable=not any(map(_reads_beyond_prefix_and_line, signatures)),
            ends_attempt=any(ENDS_ATTEMPT in signature.tags for signature in signatures),
            matches=matches,
        )
        if len(line) <= MAX_QUOTE_BYTES:
            if len(self.plans) > MAX_CACHED_SHAPES:
                self.plans.clear()
            self.plans[line.translate(MASK_DIGITS)] = plan
        return plan

    def read(
        self,
        plan: Plan,
        line: bytes,
        number: int,
        bounds: tuple[int, int],
        around: Surroundings,
        source: Source,
    ) -> Found:
        """The line's most specific event, and all its facts."""
        found: list[tuple[Event, Hashable]] = []
        explained, layout = False, plan.layout
        time = self.prefixes.time(line, layout)
        above = around.lines_before(bounds[0], b"") if is_continuation(line, source) else b""
        for signature, start, groups, alike, varying, _, form in self.counted(plan, line, source, above):
            if explained and signature.role != "fact":
                continue
            if signature.role == "noise":
                explained = True
                continue
            nearby = _NOTHING
            if signature.traceback or signature.before or signature.after:
                if not around.may_meet(signature):
                    continue
                if (met := _nearby(signature, line[layout.tag] if layout.tag else b"", bounds, around)) is None:
                    continue
                nearby = met
            explained = explained or signature.role != "fact"
            fields: Mapping[str, str] = self._fields(line, alike, varying, nearby, around.before_redraws(bounds[0]))
            if signature.decoder:
                signature, fields = self.ruleset.decoders[signature.decoder](signature, fields)
            if form == "mention":
                if not signature.cause:
                    continue
                signature, fields = as_mention(signature, fields)
            elif form == "unclear":
                signature = as_unclear(signature)
            stamp = nearby.get("time") or (line[groups["time"]] if "time" in groups else None)
            stated = self.prefixes.time_of(stamp) if stamp else None
            skipped = max(0, start - 200) if len(line) > MAX_QUOTE_BYTES else 0
            at = _place(line[skipped : skipped + MAX_QUOTE_BYTES], number, bounds, stated or time, around)
            if layout.uptime:
                at = at._replace(uptime=layout.uptime_of(line))
            variant = variant_of(signature, fields)
            found.append((_event(signature, source, at, fields), variant if form == "report" else (form, variant)))
        return found

    def counted(self, plan: Plan, line: bytes, source: Source, above: bytes = b"") -> list[Match]:
        """A line's matches in this log, the most specific first, each with its form.

        `above` holds the lines before one that continues a system log's message, and so has their writer.
        """
        if above and (writer := self._reports.writer_above(above)):
            matches = self._matches(plan.signatures, line, plan.layout)
            return self._in_order([m._replace(wording=m.wording._replace(writer=writer)) for m in matches], source)
        if plan.matches is None:
            return self._in_order(self._matches(plan.signatures, line, plan.layout), source)
        if source.format not in plan.counted:
            plan.counted[source.format] = self._in_order(plan.matches, source)
        return plan.counted[source.format]

    def _in_order(self, matches: list[Match], source: Source) -> list[Match]:
        """A line that mentions a fault reports no vaguer one, unless it is an exception's line or a daemon's own."""
        counted, mentions = [], list[Match]()
        for match in matches:
            signature, form = match.signature, self._reports.form(match.signature, match.wording, source)
            stands_alone = form == "report" and (match.wording.exception or signature.log != "job")
            if form == "mention" and not signature.has_conditions:
                mentions.append(match._replace(form=form))
            elif not mentions or stands_alone or signature.role in ("fact", "noise"):
                counted.append(match._replace(form=form))
        return counted + mentions

    def _matches(self, signatures: list[Signature], line: bytes, layout: Layout) -> list[Match]:
        matches = []
        for signature, match in match_line(signatures, line):
            wording = self._reports.wording(signature, line, match.span())
            if signature.role == "noise" and wording.exception and not signature.from_site:
                continue
            groups = {name: slice(*match.span(name)) for name, text in match.groupdict().items() if text}
            spans = {
                name: slice(span.start, min(span.stop, span.start + _LONGEST_FIELD))
                for name, span in (layout.origin | groups).items()
            }
            alike = {name: decoded(line[span]) for name, span in spans.items()}
            varying = [(name, span) for name, span in spans.items() if _DIGITS.search(line, span.start, span.stop)]
            matches.append(Match(signature, match.start(), groups, alike, varying, wording))
        return matches

    def locate(self, line: bytes, number: int, bounds: tuple[int, int], around: Surroundings) -> Occurrence:
        return _place(line[:MAX_QUOTE_BYTES], number, bounds, self.prefixes.time_of(line), around)

    def speaker_of(self, line: bytes) -> tuple[str | None, int | None, int | None]:
        """The node, rank and task that the line's own prefix names."""
        spans = self.prefixes.layout(line).origin
        node = line[spans["node"]] if "node" in spans else None
        rank = line[spans["rank"]] if "rank" in spans else None
        task = line[spans["task"]] if "task" in spans else None
        return node.decode(errors="replace") if node else None, int(rank) if rank else None, int(task) if task else None

    def _fields(
        self, line: bytes, alike: dict[str, str], varying: list[tuple[str, slice]], nearby: Captured, head: bytes
    ) -> dict[str, str]:
        fields = alike.copy()
        for name, span in varying:
            fields[name] = decoded(line[span])
        if nearby:
            fields |= {name: decoded(text[:_LONGEST_FIELD]) for name, text in nearby.items()}
        # A launcher labels a line once, however often a progress bar redraws it.
        if head:
            labels = self.prefixes.layout(head).origin
            return {name: decoded(head[labels[name]]) for name in ("node", "task") if name in labels} | fields
        return fields


def _reads_beyond_prefix_and_line(signature: Signature) -> bool:
    nearby = (signature.traceback, signature.before, signature.after)
    return "(?P<time>" in signature.pattern or any("(?P<" in pattern for pattern in nearby if pattern)


@lru_cache(maxsize=MAX_CACHED_SHAPES)
def decoded(field: bytes) -> str:
    """Thousands of ranks report the same values, which then take memory once."""
    return field.decode(errors="replace").strip()


def _nearby(signature: Signature, tag: bytes, bounds: tuple[int, int], around: Surroundings) -> dict[str, bytes] | None:
    """The named groups of a signature's conditions on other lines; None if one fails."""
    captured: dict[str, bytes] = {}
    for pattern, lines, position in (
        (signature.traceback, around.traceback, bounds[0]),
        (signature.before, around.lines_before, bounds[0]),
        (signature.after, around.lines_after, bounds[1]),
    ):
        if pattern:
            if not (nearby := search(signature, pattern, lines(position, tag))):
                return None
            captured |= {name: text for name, text in nearby.groupdict().items() if text}
    return captured


def _place(raw: bytes, number: int, bounds: tuple[int, int], time: float | None, around: Surroundings) -> Occurrence:
    if time is not None:
        return Occurrence(number, raw, time, time, time)
    earliest, latest = around.time_before(bounds[0]), around.time_after(bounds[1])
    if earliest is not None and latest is not None and latest < earliest:
        # Buffered output arrives late, so the neighbour below can be the older one.
        latest = None
    return Occurrence(number, raw, None, earliest, latest)


def _event(signature: Signature, source: Source, at: Occurrence, fields: Mapping[str, str]) -> Event:
    event = Event(signature, source, at, at, fields, node=fields.get("node"), device=fields.get("device"))
    if (rank := fields.get("rank")) and rank.isdecimal():
        event.rank = int(rank)
    if (task := fields.get("task")) and task.isdecimal():
        event.task = int(task)
    if (pid := fields.get("pid")) and pid.isdecimal():
        event.pid = int(pid)
    return event


def variant_of(signature: Signature, fields: Mapping[str, str]) -> Hashable:
    if "message" in signature.key:
        fields = {**fields, "message": _without_numbers(fields.get("message", "").translate(_MASK_DIGITS))}
    return tuple(map(fields.get, signature.key))


@lru_cache(maxsize=1024)
def _without_numbers(message: str) -> str:
    return _NUMBERS.sub("0", message)


def _digits_within(spans: list[slice], line: bytes) -> list[slice]:
    """Lines of one shape differ in nothing else."""
    places = {
        place
        for span in spans
        for run in _DIGITS.finditer(line, *span.indices(len(line))[:2])
        for place in range(*run.span())
    }
    return [slice(low, high + 1) for low, high in to_ranges(places)]


def _all_but(*skipped: slice | None) -> list[slice]:
    spans, start = [], 0
    for span in sorted(filter(None, skipped), key=lambda span: span.start):
        spans.append(slice(start, span.start))
        start = span.stop
    return [*spans, slice(start, None)]
