"""A diagnosis for a person: the verdict first, then the quoted line with its place, then what to do."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from gpu_attribution.cli.render.terminal import Line
from gpu_attribution.cli.sections import performance, racks, steps
from gpu_attribution.engine import Coverage, Diagnosis, Evidence, Finding, Symptom
from gpu_attribution.engine.conclude.explanation import ExplainedEvent
from gpu_attribution.engine.conclude.verdict import headline
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.text.wording import duration, listed, name_ranks, plural, printable, shorten
from gpu_attribution.rules.parsers.formats import FORMATS
from gpu_attribution.rules.parsers.prefixes import split_system_prefix

if TYPE_CHECKING:
    from gpu_attribution.blueprint.features.advice.current import CurrentAdvice

MARGIN = 13
_MOST_ROWS = 8
_AS_NAMED = {"sacct": "sacct", "node_events": "node events", "store": "evidence kept from an earlier diagnosis"}
_COUNTED = {"flight_recorder": "Flight Recorder dump", "captures": "capture"}
# The other entries of coverage name the collectors that brought these.
_KINDS_OF_LOG = {"job_logs", "kernel_logs", *(each.name for each in FORMATS)}
_COLOURS = {"hardware": "red", "system_software": "magenta", "application": "yellow", "none": "green"}
# The time, the node and what the error words mean are in the row above a quote.
_ERROR_WORDS = re.compile(r"(?<=[Ff]atal) +XC\d i\d Link .*")


def render(
    diagnosis: Diagnosis,
    causes: Mapping[str, Cause],
    width: int,
    provisional: str | None = None,
    current: Sequence["CurrentAdvice"] = (),
) -> list[Line]:
    cause, room = causes[diagnosis.cause], width - MARGIN
    title = printable(
        headline(
            diagnosis.workload,
            diagnosis.terminal_state,
            cause,
            diagnosis.responsible_nodes,
            diagnosis.responsible_ranks,
        )
    )
    owner = "" if cause.sub_domain == "none" else f"{cause.sub_domain.replace('_', ' ')}, "
    tag = f"{owner}{diagnosis.confidence} confidence"
    gap = " " * max(3, min(width, 94) - len(title) - len(tag))
    lines: list[Line] = [[(title, f"bold {_COLOURS.get(cause.sub_domain, '')}"), (gap, ""), (tag, "dim")], []]
    if without_a_job := _is_of_captures_alone(diagnosis):
        found = plural(len(diagnosis.findings), "finding") if diagnosis.findings else "nothing wrong"
        lines[0] = [(f"No job's log was given; the captures show {found}", "bold")]

    roots, followers, others = (
        [symptom for symptom in diagnosis.symptoms if symptom.role == role]
        for role in ("root", "downstream", "unrelated")
    )
    unknown = [symptom for symptom in others if symptom.name == "unrecognised-error"]
    noted = {evidence for finding in diagnosis.findings for evidence in finding.evidence}
    others = [symptom for symptom in others if symptom not in unknown and noted.isdisjoint(symptom.evidence)]
    table = Table(roots, followers[:_MOST_ROWS], room)
    # A finding that is also the advice is told once, under "Next".
    advised = set() if without_a_job else {action.reason for action in diagnosis.actions if not action.command}
    findings = sorted(
        (each for each in diagnosis.findings if each.summary not in advised), key=lambda each: each.fix is None
    )
    beside = performance.sentences(diagnosis, cause) | racks.sentences(diagnosis)
    next_steps = steps.rows(diagnosis.actions, diagnosis.workload, current, lambda text: wrapped([text], room))
    sections = {
        {"ambiguous": "Candidates", "unknown": "Began", "none": "Success"}.get(cause.id, "Root cause"): table.roots(),
        "Downstream" if roots else "Symptoms": _capped(table.followers(), len(followers)),
        "Unrecognised": [_quote(evidence, room) for symptom in unknown for evidence in symptom.evidence],
        "Alternatives": wrapped(
            (f"{each.cause}: {each.reason}" for each in diagnosis.alternatives if cause.id != "ambiguous"), room
        ),
        "Progress": wrapped(_progress(diagnosis), room),
        "Found" if without_a_job else "Also found": _capped(
            [row for each in findings[:_MOST_ROWS] for row in finding_rows(each, room)], len(findings)
        ),
        **{label: wrapped(text, room, most=24) for label, text in beside.items()},
        "Unrelated": wrapped((f"{shorten(each.summary, 80)}: {each.reason}" for each in others), room, most=3),
        "Now": wrapped(steps.states(current), room),
        "Next": [] if without_a_job else list(next_steps),
        "Less sure": wrapped(diagnosis.confidence_reasons if cause.id not in ("unknown", "ambiguous") else (), room),
        "Read": wrapped([_what_was_read(diagnosis)], room),
        "Not read": wrapped((f"{e.source or e.collector}: {e.error}" for e in _unread(diagnosis, files=False)), room),
        "Files": wrapped((f"{e.source}: {e.error}" for e in _unread(diagnosis, files=True)), room, most=5),
        "Provisional": wrapped([f"It may still change: {provisional}."] if provisional else (), room),
    }
    return lines + labelled(sections)


def labelled(sections: Mapping[str, list[Line]]) -> list[Line]:
    return [
        [(("" if index else label).ljust(MARGIN), "bold"), *row]
        for label, rows in sections.items()
        for index, row in enumerate(rows)
    ]


def render_explanation(events: Sequence[ExplainedEvent], width: int) -> list[Line]:
    lines: list[Line] = [[], [(f"{plural(len(events), 'event')}, in order of time", "bold")]]
    indent: Line = [(" " * MARGIN, "")]
    for event in events:
        time = f"{event.evidence.time:%H:%M:%S}" if event.evidence.time else None
        rank = None if event.rank is None else f"rank {event.rank}"
        facts = (event.cause, time, event.node, rank, f"{event.count:,} times" if event.count > 1 else None)
        lines.append(
            [(event.role.ljust(MARGIN), "bold"), (event.name, ""), ("  " + "  ".join(filter(None, facts)), "dim")]
        )
        lines.append(indent + _quote(event.evidence, width - MARGIN))
        rulings = [
            f"{event.rule}: {event.reason}",
            *(f"also {step.rule}: {step.reason}" for step in event.other_rulings),
        ]
        lines += [indent + row for row in wrapped(rulings, width - MARGIN)]
    return lines


class Table:
    """Rows of time, node and what happened."""

    def __init__(self, roots: Sequence[Symptom], followers: Sequence[Symptom], room: int) -> None:
        self._roots, self._followers, self._room = roots[:3], followers, room
        self._began = next((symptom.first_time for symptom in roots if symptom.first_time), None)
        self._node_width = max((len(_nodes(symptom.nodes)) for symptom in (*self._roots, *followers)), default=0)
        self._timed = any(symptom.first_time for symptom in (*self._roots, *followers))

    def roots(self) -> list[Line]:
        return [
            line
            for symptom in self._roots
            for line in (*self._row(symptom, relative=False), _quote(symptom.evidence[0], self._room))
        ]

    def followers(self) -> list[Line]:
        return [self._row(symptom, relative=True, whole=False)[0] for symptom in self._followers]

    def _row(self, symptom: Symptom, *, relative: bool, whole: bool = True) -> list[Line]:
        time = ""
        if symptom.first_time and relative and self._began:
            seconds = (symptom.first_time - self._began).total_seconds()
            time = ("-" if seconds <= -1 else "+") + duration(seconds)
        elif symptom.first_time:
            time = f"{'~' if symptom.time_estimated else ''}{symptom.first_time:%H:%M:%S}"
        head = time.ljust(10) if self._timed else ""
        head += _nodes(symptom.nodes).ljust(self._node_width + 2) if self._node_width else ""
        ranks = name_ranks(symptom.ranks) if symptom.ranks else ""
        suffix = f", {ranks}" if ranks not in symptom.summary and (relative or not symptom.nodes) else ""
        room = max(30, self._room - len(head))
        text = (symptom.summary if whole else shorten(symptom.summary, max(20, room - len(suffix)))) + suffix
        parts = textwrap.wrap(text, room) or [""]
        return [[(" " * len(head) if index else head, "cyan"), (part, "")] for index, part in enumerate(parts)]


def _nodes(nodes: Sequence[str]) -> str:
    return f"{len(nodes):,} nodes" if len(nodes) > 1 else "".join(nodes)


def _is_of_captures_alone(diagnosis: Diagnosis) -> bool:
    read = {entry.collector for entry in diagnosis.coverage if entry.sources_read}
    nothing_failed = (diagnosis.cause, diagnosis.terminal_state) == ("unknown", "unknown") and not diagnosis.symptoms
    return nothing_failed and "captures" in read and read.isdisjoint(_KINDS_OF_LOG)


def _progress(diagnosis: Diagnosis) -> Iterator[str]:
    """Of a running job that has not stalled; one that has says so in a finding."""
    run = diagnosis.performance
    if diagnosis.terminal_state == "running" and not diagnosis.stalled_since and run and run.last_step is not None:
        when = f" at {run.last_progress_time:%Y-%m-%d %H:%M:%S} UTC" if run.last_progress_time else ""
        yield f"Step {run.last_step:,} was logged{when}."


def finding_rows(finding: Finding, room: int) -> list[Line]:
    named = all(node in finding.summary for node in finding.nodes[:3])
    rows = wrapped([_with_nodes(() if named else finding.nodes, finding.summary)], room)
    if finding.fix:
        advice = (f"Fix: {finding.fix}", *([f"Confirm: {finding.confirm}"] if finding.confirm else ()))
        details = [*(_quote(each, room - 2) for each in finding.evidence[:1]), *wrapped(advice, room - 2)]
        rows += [[("  ", ""), *row] for row in details]
    return rows


def _with_nodes(nodes: Sequence[str], sentence: str) -> str:
    return f"{listed(nodes)}: {sentence}" if nodes else sentence


def _without_kernel_prefix(line: str) -> str:
    """Any other sender's name stays, because it tells a report from a mention."""
    prefix, text = split_system_prefix(line)
    while prefix.is_kernel:
        line = text
        prefix, text = split_system_prefix(line)
    return line


def _quote(evidence: Evidence, room: int) -> Line:
    place = f"{evidence.source}:{evidence.line}" if evidence.line else evidence.source
    text = _ERROR_WORDS.sub(" ...", _without_kernel_prefix(evidence.text))
    return [(place + "  ", "dim"), (shorten(text.expandtabs(1), max(60, room - len(place) - 2)), "italic")]


def wrapped(sentences: Iterable[str], room: int, most: int = _MOST_ROWS) -> list[Line]:
    every = list(sentences)
    parts = [
        part
        for sentence in every[:most]
        for part in textwrap.wrap(printable(sentence), room, subsequent_indent="  ", break_on_hyphens=False)
    ]
    return _capped([[(part, "")] for part in parts], len(every), most)


def _capped(rows: list[Line], total: int, most: int = _MOST_ROWS) -> list[Line]:
    return [*rows, [(f"and {total - most:,} more (--json shows all)", "dim")]] if total > most else rows


def _unread(diagnosis: Diagnosis, *, files: bool) -> list[Coverage]:
    """Errors before what was left out on purpose."""
    entries = (entry for entry in diagnosis.coverage if entry.error and (entry.collector == "files") == files)
    return sorted(entries, key=lambda entry: entry.status == "empty")


def _what_was_read(diagnosis: Diagnosis) -> str:
    parts, metrics = [], "no metrics"
    nodes = len(diagnosis.workload.nodes)
    for entry in diagnosis.coverage:
        name = entry.collector.replace("_", " ").removesuffix(" logs")
        missing = f" (not {listed(entry.missing_nodes)})" if entry.missing_nodes else ""
        heard = f" of {nodes - len(entry.missing_nodes):,}/{nodes:,} nodes{missing}" if nodes else ""
        if entry.collector == "metrics":
            metrics = f"metrics{heard}" if entry.status != "empty" else metrics
        elif entry.collector == "kernel_logs" and entry.sources_read and nodes:
            parts.append(f"kernel logs{heard}")
        elif entry.collector in _COUNTED:
            parts.append(plural(entry.sources_read, _COUNTED[entry.collector]))
        elif entry.collector in _AS_NAMED:
            parts.append(_AS_NAMED[entry.collector])
        elif entry.collector in _KINDS_OF_LOG:
            parts.append(plural(entry.sources_read, f"{name} log") if entry.sources_read else f"no {name} log")
    return ", ".join([*parts, metrics])
