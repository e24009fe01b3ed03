"""Combines the same hardware problem on many nodes into one finding."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_attribution.engine import Evidence, Finding, Timeline
from gpu_attribution.engine.model.artifacts import PrintoutLine
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import duration, listed, natural_order, printable, shorten
from gpu_attribution.rules.correlation.common import OUT_OF_SCOPE
from gpu_attribution.rules.findings.hardware.tool_outputs import ToolOutput
from gpu_attribution.rules.findings.nodes import is_outside_allocation

# A capture by a prolog, an epilog or a quick operator still shows the node as the job had it.
CAPTURE_SLACK_SECONDS = 900

_MAX_QUOTES, _MAX_QUOTES_PER_PROBLEM, _MAX_SENTENCES = 6, 3, 3


@dataclass(frozen=True, kw_only=True)
class NodeProblem:
    """One problem on one node."""

    sentence: str
    node: str | None
    evidence: tuple[Evidence, ...]
    # The log that showed it, which is named if the node is not known.
    log: str = ""
    # How long before or after the job it was captured, in words; empty if it was captured during the job.
    when: str = ""
    out_of_scope: bool = False

    @property
    def place(self) -> str:
        return self.node or self.log


def make_problem(job: Timeline, output: ToolOutput[Any], sentence: str, lines: Iterable[PrintoutLine]) -> NodeProblem:
    printout = output.printout
    return NodeProblem(
        sentence=sentence,
        node=output.node,
        evidence=tuple(map(output.quote, list(lines)[:_MAX_QUOTES_PER_PROBLEM])),
        log=printout.log.name + ("" if printout.task is None else f", task {printout.task}"),
        when=describe_time_outside_job(job, output.time),
        out_of_scope=is_outside_allocation(job, output.node),
    )


def describe_time_outside_job(job: Timeline, time: float | None) -> str:
    """Returns an empty string unless the time is known to be well outside the job's window."""
    start, end = job.scope.window
    if time is not None and time < start - CAPTURE_SLACK_SECONDS:
        return f"{duration(start - time)} before the job started"
    if time is not None and time > end + CAPTURE_SLACK_SECONDS:
        return f"{duration(time - end)} after the job ended"
    return ""


def combine_problems(finding_id: str, problems: Iterable[NodeProblem], *, fix: str, confirm: str) -> Iterator[Finding]:
    """Yields one finding for the job's nodes, and an out-of-scope one for any other nodes."""
    ordered = sorted(problems, key=lambda each: (bool(each.when), not each.node, natural_order(each.place)))
    for out_of_scope in (False, True):
        if group := [each for each in ordered if each.out_of_scope == out_of_scope]:
            quotes = dict.fromkeys(line for each in group[:_MAX_QUOTES] for line in each.evidence)
            yield Finding(
                id=OUT_OF_SCOPE if out_of_scope else finding_id,
                summary=printable(_summarise(group) + (" The job did not run there." if out_of_scope else "")),
                nodes=tuple(dict.fromkeys(each.node for each in group if each.node)),
                evidence=tuple(quotes)[:_MAX_QUOTES],
                fix=fix,
                confirm=confirm,
            )


def _summarise(problems: Sequence[NodeProblem]) -> str:
    groups = list(group_by(problems, lambda each: (each.sentence, bool(each.node))).values())
    sentences = []
    for group in groups[:_MAX_SENTENCES]:
        first = group[0]
        when = f" (captured {first.when})" if first.when else ""
        sentences.append(f"{'On' if first.node else 'In'} {_list_places(group)}, {shorten(first.sentence, 400)}{when}.")
    if rest := [each for group in groups[_MAX_SENTENCES:] for each in group]:
        sentences.append(f"There are similar problems on {_list_places(rest)}.")
    return " ".join(sentences)


def _list_places(problems: Iterable[NodeProblem]) -> str:
    return shorten(listed(list(dict.fromkeys(each.place for each in problems))), 200)
