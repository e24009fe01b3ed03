"""Turns one line that holds a trigger into events.

The slow work is done once for each shape of line (see `text.patterns`), and kept in a `ShapePlan`: which signatures
match, where their groups lie, and whether the line reports the fault or only mentions it. For the shape

    [rank00]: RuntimeError: CUDA error: uncorrectable ECC error encountered

the plan says that `rank` is bytes 5 to 7. Reading another such line then only slices out its fields and its time, and
checks any conditions on the lines around it. A line gives at most one event besides its facts: the most specific.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from gpu_attribution.engine.extract import reports
from gpu_attribution.engine.extract.matcher import matcher_for
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.extract.tracebacks import TracebackReader
from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.inputs import ExtractionRules
from gpu_attribution.engine.model.signature_search import SEARCH_WINDOW_BYTES, match_line
from gpu_attribution.engine.text.patterns import MASK_DIGITS, MAX_CACHED_SHAPES, group_spans
from gpu_attribution.engine.text.prefix import Layout, Prefixes
from gpu_attribution.engine.text.wording import to_ranges

# A signature with this tag closes an attempt: later lines of the log never fold into earlier events.
ENDS_ATTEMPT = "ends-attempt"
# A signature with this tag matches a line that a program or its launcher prints only as it starts.
STARTS_LAUNCH = "starts-launch"
# The roles of errors, exits and successes.
OUTCOME_ROLES = frozenset({"cause", "downstream"})
MAX_QUOTE_BYTES = 2000
MAX_FIELD_BYTES = 300
# A long line with more triggers than this is "crowded", and costs as much as a thousand others.
MAX_TRIGGERS_PER_LINE = 256

_IDENTIFYING_FIELDS = ("node", "rank", "task", "device", "time")
_INDENTED_AFTER_PREFIX = re.compile(rb"\] {5,}\S")
_MASK_DIGITS = str.maketrans("123456789", "0" * 9)
_DIGITS = re.compile(rb"\d+")
_NUMBERS = re.compile(r"\b\w*?\d\w*")

# The start and end of a line in its chunk's buffer.
Bounds = tuple[int, int]
# A line's events, each with its variant: the values of its signature's key, by which it is folded.
LineEvents = Sequence[tuple[Event, Hashable]]


class SignatureMatch(NamedTuple):
    signature: Signature
    start: int
    groups: dict[str, slice]
    # The fields (groups and origin) of the line that was matched.
    fields: dict[str, str]
    # The fields that hold digits. Only these differ in another line of the same shape.
    varying: list[tuple[str, slice]]
    wording: reports.Wording
    # This is set once the kind of log is known.
    form: reports.Form = "report"

    @property
    def has_traceback(self) -> bool:
        """Whether the line is an error in the form of an exception, so that a traceback may stand above it."""
        return self.signature.role in OUTCOME_ROLES and (self.wording.exception or "exception" in self.signature.tags)


@dataclass(eq=False, slots=True)
class ShapePlan:
    """What holds for all lines of one shape."""

    signatures: list[Signature]
    layout: Layout
    # The digits in which two such lines must agree to be repeats of one event.
    identity: list[slice]
    # False where equal lines can give different events, because fields come from other lines.
    repeatable: bool
    ends_attempt: bool
    starts_launch: bool
    # Whether the line is indented like a traceback's source line.
    may_be_source: bool
    # None if a pattern tests digits, so that each line must be matched on its own.
    matches: list[SignatureMatch] | None
    # The result of `effective_matches`, for each format of log.
    matches_by_format: dict[str, list[SignatureMatch]] = field(default_factory=dict)


class LineReader:
    def __init__(self, ruleset: ExtractionRules, prefixes: Prefixes) -> None:
        self.ruleset = ruleset
        self.matcher = matcher_for(ruleset)
        self.prefixes = prefixes
        self.crowded_lines = 0
        self._classifier = reports.ReportClassifier(ruleset, self.prefixes)
        # A plan is keyed by the shape but built from the line itself, which `lru_cache` cannot do.
        self._plans: dict[bytes, ShapePlan] = {}
        self._plans_at_end: dict[bytes, ShapePlan] = {}
        self.tracebacks = TracebackReader(ruleset.report_forms.tracebacks)

    def plan(self, line: bytes) -> ShapePlan:
        return self._plans.get(line.translate(MASK_DIGITS)) or self._add_plan(line, self._plans, self.matcher.triggered)

    def plan_at_end(self, line: bytes) -> ShapePlan | None:
        """The plan for a line at the end of a log, if it may match an `at_end` signature and matches no other."""
        if any(each.role != "fact" for each, _ in match_line(self.plan(line).signatures, line)):
            return None
        plan = self._plans_at_end.get(line.translate(MASK_DIGITS))
        plan = plan or self._add_plan(line, self._plans_at_end, self.matcher.triggered_at_end)
        return plan if plan.signatures else None

    def read(
        self, plan: ShapePlan, line: bytes, number: int, bounds: Bounds, around: Surroundings, source: Source
    ) -> LineEvents:
        """The line's most specific event, and all its facts."""
        events: list[tuple[Event, Hashable]] = []
        layout, tag = plan.layout, plan.layout.tag_of(line)
        # A traceback's source line is never a message, so it gives only facts.
        explained = plan.may_be_source and self.tracebacks.is_source_line(around, line, bounds[0], tag)
        line_time = self.prefixes.time_of(line, layout)
        above = around.lines_before(bounds[0], b"") if reports.is_continuation(line, source) else b""
        for match in self.effective_matches(plan, line, source, above):
            signature, form = match.signature, match.form
            if explained and signature.role != "fact":
                continue
            if signature.role == "noise":
                explained = True
                continue
            nearby: dict[str, bytes] | None = {}
            if signature.has_conditions:
                nearby = around.check_conditions(signature, tag, bounds)
            if nearby is None:
                continue
            explained = explained or signature.role != "fact"
            fields: Mapping[str, str] = self._fields(line, match, nearby, around.head_before_redraws(bounds[0]))
            if signature.decoder:
                signature, fields = self.ruleset.decoders[signature.decoder](signature, fields)
            if form == "mention":
                if not signature.cause:
                    continue
                signature, fields = reports.as_mention(signature, fields)
            elif form == "unclear":
                signature = reports.as_unclear(signature)
            # A `time` group outranks the time in the line's prefix.
            stamp = nearby.get("time") or (line[match.groups["time"]] if "time" in match.groups else None)
            stated_time = self.prefixes.time_of(stamp) if stamp else None
            quote_start = max(0, match.start - 200) if len(line) > MAX_QUOTE_BYTES else 0
            quote = line[quote_start : quote_start + MAX_QUOTE_BYTES]
            at = _occurrence(quote, number, bounds, stated_time or line_time, around)
            if layout.uptime:
                at = at._replace(uptime=layout.uptime_of(line))
            event, variant = _event(signature, source, at, fields), variant_of(signature, fields)
            if match.has_traceback:
                event.traceback = self.tracebacks.read(around, bounds, tag)
            events.append((event, variant if form == "report" else (form, variant)))
        return events

    def effective_matches(
        self, plan: ShapePlan, line: bytes, source: Source, above: bytes = b""
    ) -> list[SignatureMatch]:
        """The matches that count in this log, the most specific first, each with its form.

        For a line that continues a system log's message, `above` holds the lines before it, which name its writer.
        """
        if above and (writer := self._classifier.last_writer(above)):
            matches = self._match(plan.signatures, line, plan.layout)
            matches = [each._replace(wording=each.wording._replace(writer=writer)) for each in matches]
            return self._classify(matches, source)
        if plan.matches is None:
            return self._classify(self._match(plan.signatures, line, plan.layout), source)
        if source.format not in plan.matches_by_format:
            plan.matches_by_format[source.format] = self._classify(plan.matches, source)
        return plan.matches_by_format[source.format]

    def locate(self, line: bytes, number: int, bounds: Bounds, around: Surroundings) -> Occurrence:
        """Dates any line, by its own timestamp or by its neighbours'."""
        return _occurrence(line[:MAX_QUOTE_BYTES], number, bounds, self.prefixes.time_of(line), around)

    def origin_of(self, line: bytes) -> tuple[str | None, int | None, int | None]:
        """The node, rank and task that the line's own prefix names."""
        layout = self.prefixes.layout(line)
        rank, task = layout.origin.get("rank"), layout.origin.get("task")
        return layout.node_of(line), int(line[rank]) if rank else None, int(line[task]) if task else None

    def _add_plan(
        self, line: bytes, plans: dict[bytes, ShapePlan], triggered: Callable[[bytes], list[Signature]]
    ) -> ShapePlan:
        plan = self._build_plan(line, triggered(line))
        if len(line) <= MAX_QUOTE_BYTES:
            if len(plans) > MAX_CACHED_SHAPES:
                plans.clear()
            plans[line.translate(MASK_DIGITS)] = plan
        return plan

    def _build_plan(self, line: bytes, triggered: list[Signature]) -> ShapePlan:
        if len(line) > SEARCH_WINDOW_BYTES and len(self.matcher.triggers.ends(line)) > MAX_TRIGGERS_PER_LINE:
            self.crowded_lines += 1
        layout = self.prefixes.layout(line)
        identity = [span for name, span in layout.origin.items() if name != "pid"]
        # For these signatures any digit may change the match or its meaning, so repeats may differ only in their time.
        digit_sensitive = [signature for signature in triggered if signature.tests_digits or signature.decoder]
        if digit_sensitive:
            identity += _spans_outside(layout.stamp, layout.uptime)
        others = [signature for signature in triggered if not (signature.tests_digits or signature.decoder)]
        # Once a match is certain to give the line's event, less specific ones are dropped. Facts always stay.
        decided, matches = False, []
        for match in self._match(others, line, layout):
            signature = match.signature
            if signature.role != "fact":
                if decided:
                    continue
                decided = not signature.has_conditions and match.wording.is_report_in_any_log
            matches.append(match)
            names = {*_IDENTIFYING_FIELDS, *signature.key} - {"message"}
            identity += [span for name, span in match.groups.items() if name in names]
            identity += [layout.origin[name] for name in signature.key if name in layout.origin]
        signatures = digit_sensitive + [match.signature for match in matches]
        tests_digits = any(signature.tests_digits for signature in digit_sensitive)
        if digit_sensitive and not tests_digits:
            matches = self._match(signatures, line, layout)
        return ShapePlan(
            signatures,
            layout,
            identity=_digits_within(identity, line),
            repeatable=not any(map(_takes_time_or_other_lines, signatures)),
            ends_attempt=any(ENDS_ATTEMPT in signature.tags for signature in signatures),
            starts_launch=any(STARTS_LAUNCH in signature.tags for signature in signatures),
            may_be_source=bool(signatures) and self._is_indented(line),
            matches=None if tests_digits else matches,
        )

    def _is_indented(self, line: bytes) -> bool:
        if b"    " not in line:
            return False
        return self.prefixes.split_label(line)[2].startswith(b"    ") or bool(_INDENTED_AFTER_PREFIX.search(line))

    def _match(self, signatures: list[Signature], line: bytes, layout: Layout) -> list[SignatureMatch]:
        matches = []
        for signature, match in match_line(signatures, line):
            wording = self._classifier.wording(signature, line, match.span())
            # Built-in noise never silences an exception's line.
            if signature.role == "noise" and wording.exception and not signature.from_site:
                continue
            groups = group_spans(match)
            spans = {
                name: slice(span.start, min(span.stop, span.start + MAX_FIELD_BYTES))
                for name, span in (layout.origin | groups).items()
            }
            fields = {name: decode_field(line[span]) for name, span in spans.items()}
            varying = [(name, span) for name, span in spans.items() if _DIGITS.search(line, span.start, span.stop)]
            matches.append(SignatureMatch(signature, match.start(), groups, fields, varying, wording))
        return matches

    def _classify(self, matches: list[SignatureMatch], source: Source) -> list[SignatureMatch]:
        """Sets each match's form, and moves mentions to the end.

        A mention hides the less specific matches after it, unless the line is an exception's or a daemon's own.
        """
        kept, mentions = [], list[SignatureMatch]()
        for match in matches:
            signature, form = match.signature, self._classifier.form(match.signature, match.wording, source)
            is_firm_report = form == "report" and (match.wording.exception or signature.log != "job")
            if form == "mention" and not signature.has_conditions:
                mentions.append(match._replace(form=form))
            elif not mentions or is_firm_report or signature.role in ("fact", "noise"):
                kept.append(match._replace(form=form))
        return kept + mentions

    def _fields(self, line: bytes, match: SignatureMatch, nearby: dict[str, bytes], head: bytes) -> dict[str, str]:
        fields = match.fields.copy()
        for name, span in match.varying:
            fields[name] = decode_field(line[span])
        for name, text in nearby.items():
            fields[name] = decode_field(text[:MAX_FIELD_BYTES])
        # A launcher labels a line only once, at its head, however often a progress bar redraws it.
        if head:
            origin = self.prefixes.layout(head).origin
            return {name: decode_field(head[origin[name]]) for name in ("node", "task") if name in origin} | fields
        return fields


@lru_cache(maxsize=MAX_CACHED_SHAPES)
def decode_field(field: bytes) -> str:
    """This is cached so that a value which thousands of ranks report takes memory once."""
    return field.decode(errors="replace").strip()


def variant_of(signature: Signature, fields: Mapping[str, str]) -> Hashable:
    """The values of the signature's key. Messages that differ only in their numbers are one variant."""
    if "message" in signature.key:
        fields = {**fields, "message": _without_numbers(fields.get("message", "").translate(_MASK_DIGITS))}
    return tuple(map(fields.get, signature.key))


@lru_cache(maxsize=1024)
def _without_numbers(message: str) -> str:
    return _NUMBERS.sub("0", message)


def _takes_time_or_other_lines(signature: Signature) -> bool:
    """Whether the signature captures a time of its own, or any field from the lines around its match."""
    conditions = (signature.traceback, signature.before, signature.after)
    return "(?P<time>" in signature.pattern or any("(?P<" in pattern for pattern in conditions if pattern)


def _occurrence(raw: bytes, number: int, bounds: Bounds, time: float | None, around: Surroundings) -> Occurrence:
    if time is not None:
        return Occurrence(number, raw, time, time, time)
    earliest, latest = around.time_before(bounds[0]), around.time_after(bounds[1])
    if earliest is not None and latest is not None and latest < earliest:
        # Buffered output arrives late, so the dated line below can be the older one.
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


def _digits_within(spans: list[slice], line: bytes) -> list[slice]:
    """The runs of digits inside the spans, merged and in order."""
    offsets: set[int] = set()
    for span in spans:
        for run in _DIGITS.finditer(line, *span.indices(len(line))[:2]):
            offsets.update(range(*run.span()))
    return [slice(low, high + 1) for low, high in to_ranges(offsets)]


def _spans_outside(*skipped: slice | None) -> list[slice]:
    spans, start = [], 0
    for span in sorted(filter(None, skipped), key=lambda span: span.start):
        spans.append(slice(start, span.start))
        start = span.stop
    return [*spans, slice(start, None)]
