"""Ranks the lines that no signature knows, by comparing how all of the job's logs end."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from gpu_attribution.engine.conclude.symptoms import Lines, quote
from gpu_attribution.engine.correlate.timeline import Timeline, cached_between_rulings, in_window
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK
from gpu_attribution.engine.extract.unknown_lines import (
    Minority,
    Severity,
    UnknownLine,
    UnknownLines,
    is_few,
    is_rarity_telling,
    templates_of,
)
from gpu_attribution.engine.model.diagnosis import Diagnosis, Finding
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.sections import Lead
from gpu_attribution.engine.text.wording import listed, name_ranks, natural_order, printable, to_ranges

ERROR_IN_SUCCESS = "job.unrecognised_error"

_MAX_LEADS = 6
# Errors that every rank printed leave room for the lines that only a few did.
_MAX_COMMON_LEADS = 4
_LINES_NEAR_A_ROOT = 40


class RankedLine(NamedTuple):
    source: Source
    line: UnknownLine
    # Who printed it, if only a few did.
    rarity: str | None


def rank_unknown_lines(job: Timeline, logs: Sequence[UnknownLines]) -> list[RankedLine]:
    """The distinct new lines that look like errors or that only a few ranks printed, the likeliest cause first."""
    logs = [log for log in logs if log.lines or log.source.log_class == "job"]
    wanted = {line.template for log in logs for line in log.lines}
    for log in logs:
        if log.source.log_class == "job":
            wanted.difference_update(log.healthy)
    healthy_until = _healthy_until(job)
    found = [
        each
        for peers in group_by(_last_parts(job, logs), lambda log: _family(log.source)).values()
        for each in _compare(peers, wanted)
        if in_window(each.line.at, job.scope) and (each.line.at.time or healthy_until) >= healthy_until
    ]
    found.sort(key=lambda each: (each.source.last_time or 0, each.source.sort_key, each.line.at.line), reverse=True)
    found.sort(key=lambda each: (each.source.log_class != "job", -each.line.severity, not each.rarity))
    return [same[0] for same in group_by(found, lambda each: each.line.message).values()]


def error_like(ranked: Sequence[RankedLine]) -> Lines:
    """The lines for the symptom `unrecognised-error`. A node's are given only if the job's own logs have none."""
    errors = [each for each in ranked if each.line.severity > Severity.PLAIN]
    own = [each for each in errors if each.source.log_class == "job"]
    return [(each.source, each.line.at) for each in own or errors]


def add_leads(job: Timeline, diagnosis: Diagnosis, ranked: Sequence[RankedLine]) -> Diagnosis:
    own = [each for each in ranked if each.source.log_class == "job"]
    if diagnosis.cause == "none":
        return _point_out_errors(diagnosis, own)
    common = (each for each in own if not each.rarity and _adds_to_the_cause(job, diagnosis, each))
    wanted = {each.line.message for each in islice(common, _MAX_COMMON_LEADS)}
    chosen = islice((each for each in own if each.rarity or each.line.message in wanted), _MAX_LEADS)
    leads = (Lead(**vars(quote(each.source, each.line.at)), reason=printable(_reason(each))) for each in chosen)
    return replace(diagnosis, leads=tuple(leads))


def _point_out_errors(diagnosis: Diagnosis, ranked: Sequence[RankedLine]) -> Diagnosis:
    """A success has no leads. But a script prints "Done" after a failure too, so an unsure one shows its errors."""
    errors = [each for each in ranked if each.line.severity >= Severity.ERROR][:_MAX_COMMON_LEADS]
    if not errors or diagnosis.terminal_state != "pass" or diagnosis.confidence == "high":
        return diagnosis
    finding = Finding(
        id=ERROR_IN_SUCCESS,
        summary="The job seems to have succeeded, but a line near its end looks like an error that no signature knows.",
        evidence=tuple(quote(each.source, each.line.at) for each in errors),
        fix="Check the job's results. With `set -eo pipefail`, a batch script stops at the first command that fails.",
    )
    return replace(diagnosis, findings=(*diagnosis.findings, finding))


def _adds_to_the_cause(job: Timeline, diagnosis: Diagnosis, error: RankedLine) -> bool:
    """The surer the cause is, the more it takes for an error that is not rare to be worth reading."""
    at, severity = error.line.at, error.line.severity
    if diagnosis.cause == "unknown":
        return True
    if diagnosis.confidence != "high":
        return severity >= Severity.ERROR
    root = diagnosis.roots[0].evidence[0] if diagnosis.roots else None
    if not root or _has_firm_root(job):
        return False
    distance = abs((root.line or 0) - (error.source.line_number(at.line) or 0))
    is_near = root.source == error.source.name and distance <= _LINES_NEAR_A_ROOT
    return severity >= (Severity.ERROR if is_near else Severity.EXCEPTION)


@cached_between_rulings
def _has_firm_root(job: Timeline) -> bool:
    """Whether a specific signature gives the cause, and not only one for any exception."""
    return any(job.weight(root) == "firm" for root in job.candidates)


def _healthy_until(job: Timeline) -> float:
    """When the last step but one was logged. It dates the healthy part of a log that has no steps, such as stderr."""
    times = {mark.step: mark.at.time for mark in job.progress if mark.at.time is not None}
    return sorted(times.values())[-2] - REPORTING_SLACK if len(times) > 1 else 0


def _last_parts(job: Timeline, logs: Sequence[UnknownLines]) -> list[UnknownLines]:
    """Leaves out the rotated parts of a log that has steps in a later part."""
    last_with_steps = {mark.source.log: mark.source.part for mark in job.progress}
    return [each for each in logs if each.source.part >= last_with_steps.get(each.source.log, each.source.part)]


def _family(source: Source) -> tuple[str, bytes]:
    """Equal for the logs that each rank or node writes, such as rank-3.err and rank-12.err."""
    name = source.log.replace(source.node, "") if source.node else source.log
    return source.log_class, templates_of(name.replace("/", " ").encode(errors="replace"))[0]


def _compare(peers: Sequence[UnknownLines], wanted: set[int]) -> Iterator[RankedLine]:
    """The wanted lines of one family of logs that look like errors, or that few ranks printed."""
    printed: defaultdict[str, set[int]] = defaultdict(set)
    for log in peers:
        printed[log.source.log] |= wanted.intersection(log.templates)
    counts = Counter(template for templates in printed.values() for template in templates)
    # The first rank logs much that the others do not, and so does a rank that logs the steps for all.
    with_steps = {log.source.log for log in peers if log.source.samples}
    routine = printed[min(printed, key=natural_order)] | (printed[with_steps.pop()] if len(with_steps) == 1 else set())

    def rarity(line: UnknownLine) -> str | None:
        count = counts[line.template]
        if line.minority and count == 1:
            return _describe(line.minority)
        if is_few(count, len(printed)) and line.template not in routine:
            return f"of {len(printed):,} logs like this, only {'this one has' if count == 1 else f'{count:,} have'} it"
        return None

    found = [
        RankedLine(log.source, line, rarity(line) if log.source.log_class == "job" else None)
        for log in peers
        for line in log.lines
        if line.template in wanted
    ]
    is_telling = is_rarity_telling(len({each.source.log for each in found if each.rarity}), len(printed))
    for each in found:
        if each.line.severity > Severity.PLAIN or (each.rarity and is_telling):
            yield each


def _describe(minority: Minority) -> str:
    kind, names, total = minority
    plural = "processes" if kind == "process" else f"{kind}s"
    who = listed(names)
    if kind in ("rank", "task"):
        who = name_ranks(to_ranges(map(int, names))).replace("rank", kind)
    return f"of {total:,} {plural}, only {who} printed it"


def _reason(each: RankedLine) -> str:
    if each.line.severity is Severity.PLAIN:
        return each.rarity or ""
    return f"it looks like an error, and {each.rarity or 'is new near the end of the log'}"
