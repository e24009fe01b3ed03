"""Reads one candidate line into events."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from operator import itemgetter

from gpu_attribution.engine.clock import Clock
from gpu_attribution.engine.events import Event, Occurrence, Source
from gpu_attribution.engine.extract.matcher import compiled, match_line, matcher_for
from gpu_attribution.engine.extract.prefix import MASK_DIGITS, MOST_REMEMBERED, Layout, Prefixes
from gpu_attribution.engine.extract.surroundings import Surroundings
from gpu_attribution.engine.ruleset import Ruleset, Signature

# A signature with this tag closes an attempt: what follows it in the log never folds with what came before.
ENDS_ATTEMPT = "ends-attempt"
LONGEST_QUOTE = 2000
_LONGEST_FIELD = 300
_IDENTIFYING_FIELDS = ("node", "rank", "task", "device", "time")
_NUMBERS = re.compile(r"\b\w*?\d\w*")


@dataclass(eq=False, slots=True)
class Plan:
    """What is known of every line of one shape, that is, with the same text but for its digits."""

    signatures: list[Signature]
    layout: Layout
    # Picks out the parts in which two such lines must agree to be repeats.
    identity: Callable[[bytes], Hashable]
    # False where equal lines can mean different things, by what they take from other lines.
    repeatable: bool
    ends_attempt: bool


class LineReader:
    def __init__(self, ruleset: Ruleset, clock: Clock) -> None:
        self.matcher = matcher_for(ruleset)
        self.prefixes = Prefixes(ruleset, clock)
        self.plans: dict[bytes, Plan] = {}
        self._decoders = ruleset.decoders

    def plan(self, line: bytes) -> Plan:
        return self.plans.get(line.translate(MASK_DIGITS)) or self._learn(line)

    def _learn(self, line: bytes) -> Plan:
        layout = self.prefixes.layout(line)
        spans = [span for name, span in layout.speaker.items() if name != "pid"]
        triggered = self.matcher.triggered(line)
        # These may match other lines of this shape, or mean something else there.
        signatures = [signature for signature in triggered if signature.tests_digits or signature.decoder]
        spans += _all_but(layout.stamp, layout.uptime) if signatures else []
        decided = False
        for signature, match in match_line([each for each in triggered if each not in signatures], line):
            if not decided or signature.role == "fact":
                decided = decided or not (signature.role == "fact" or signature.has_conditions)
                signatures.append(signature)
                names = {*_IDENTIFYING_FIELDS, *signature.key} - {"message"}
                spans += [
                    slice(*match.span(name)) for name, text in match.groupdict().items() if text and name in names
                ]
                spans += [layout.speaker[name] for name in signature.key if name in layout.speaker]
        plan = Plan(
            signatures,
            layout,
            identity=itemgetter(*spans or [slice(0, 0)]),
            repeatable=not any(map(_reads_beyond_prefix_and_line, signatures)),
            ends_attempt=any(ENDS_ATTEMPT in signature.tags for signature in signatures),
        )
        if len(line) <= LONGEST_QUOTE:
            if len(self.plans) > MOST_REMEMBERED:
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
    ) -> list[tuple[Event, Hashable]]:
        """The line's most specific event and all its facts, each with what sets it apart from similar ones."""
        found: list[tuple[Event, Hashable]] = []
        explained = False
        time = self.prefixes.time(line, plan.layout)
        for signature, match in match_line(plan.signatures, line):
            if explained and signature.role != "fact":
                continue
            if signature.role == "noise":
                explained = True
                continue
            captured = _capture(signature, match, line[plan.layout.tag] if plan.layout.tag else b"", bounds, around)
            if captured is None:
                continue
            explained = explained or signature.role != "fact"
            fields: Mapping[str, str] = {
                name: text[:_LONGEST_FIELD].decode(errors="replace").strip()
                for name, text in (self._speaker(line, plan.layout, bounds, around) | captured).items()
            }
            if signature.decoder:
                signature, fields = self._decoders[signature.decoder](signature, fields)
            stated = self.prefixes.time_of(captured["time"]) if "time" in captured else None
            skipped = max(0, match.start() - 200) if len(line) > LONGEST_QUOTE else 0
            at = _place(line[skipped : skipped + LONGEST_QUOTE], number, bounds, stated or time, around)
            if plan.layout.uptime:
                at = at._replace(uptime=float(line[plan.layout.uptime]))
            found.append((_event(signature, source, at, fields), _variant(signature, fields)))
        return found

    def locate(self, line: bytes, number: int, bounds: tuple[int, int], around: Surroundings) -> Occurrence:
        return _place(line[:LONGEST_QUOTE], number, bounds, self.prefixes.time_of(line), around)

    def _speaker(self, line: bytes, layout: Layout, bounds: tuple[int, int], around: Surroundings) -> dict[str, bytes]:
        speaker = {name: line[span] for name, span in layout.speaker.items()}
        # A launcher labels a line once, however often a progress bar redraws it.
        if head := around.before_redraws(bounds[0]):
            labels = self.prefixes.layout(head).speaker
            return {name: head[labels[name]] for name in ("node", "task") if name in labels} | speaker
        return speaker


def _reads_beyond_prefix_and_line(signature: Signature) -> bool:
    nearby = (signature.traceback, signature.before, signature.after)
    return "(?P<time>" in signature.pattern or any("(?P<" in pattern for pattern in nearby if pattern)


def _capture(
    signature: Signature, match: re.Match[bytes], tag: bytes, bounds: tuple[int, int], around: Surroundings
) -> dict[str, bytes] | None:
    """The named groups of the pattern and of its conditions on other lines; None if a condition fails."""
    captured = {name: text for name, text in match.groupdict().items() if text}
    if not signature.has_conditions:
        return captured
    for pattern, lines, position in (
        (signature.traceback, around.traceback, bounds[0]),
        (signature.before, around.lines_before, bounds[0]),
        (signature.after, around.lines_after, bounds[1]),
    ):
        if pattern:
            if not (around.may_hold(pattern) and (nearby := compiled(pattern).search(lines(position, tag)))):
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
    get = fields.get
    rank, task, pid = (
        int(text) if text and text.isdecimal() else None for text in (get("rank"), get("task"), get("pid"))
    )
    return Event(
        signature, source, at, at, fields, node=get("node"), rank=rank, task=task, pid=pid, device=get("device")
    )


def _variant(signature: Signature, fields: Mapping[str, str]) -> Hashable:
    if not signature.key:
        return ()
    return tuple(
        _NUMBERS.sub("0", fields.get(name, "")) if name == "message" else fields.get(name) for name in signature.key
    )


def _all_but(*skipped: slice | None) -> list[slice]:
    spans, start = [], 0
    for span in sorted(filter(None, skipped), key=lambda span: span.start):
        spans.append(slice(start, span.start))
        start = span.stop
    return [*spans, slice(start, None)]
