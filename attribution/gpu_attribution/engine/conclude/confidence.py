"""Rates a verdict: confidence starts high, and each kind of doubt lowers it once. See docs/reference/diagnosis.md."""

from collections.abc import Iterator, Sequence

from gpu_attribution.engine.conclude.coverage import MISSING_KERNEL_LOG, has_kernel_log
from gpu_attribution.engine.correlate.rulings import DoubtKind
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Confidence, Coverage
from gpu_attribution.engine.model.events import Event
from gpu_attribution.engine.model.inputs import Platforms

_LEVELS: tuple[Confidence, ...] = ("high", "medium", "low")


def rate_confidence(
    job: Timeline, cause: str, roots: Sequence[Event], coverage: Sequence[Coverage], platforms: Platforms
) -> tuple[Confidence, tuple[str, ...]]:
    """The level, and the reasons why it is not higher."""
    if cause == "unknown":
        return "low", ("the evidence does not show a cause",)
    if cause == "ambiguous":
        return "low", ("several causes fit, and the evidence does not show which came first",)
    doubts = list(_doubts_about_roots(job, cause, roots, coverage))
    doubts += _doubts_about_coverage(job, cause, coverage, platforms)
    reasons = list(dict.fromkeys(reason for _, reason in doubts))
    steps_down = len({kind for kind, _ in doubts})
    if roots and cause != "none" and job.weight(roots[0]) == "weak":
        steps_down += 1
    if any(_blames_without_confirmation(job, root) for root in roots):
        reasons.append("only one kind of evidence points at the node")
        steps_down = max(steps_down, 1)
    return _LEVELS[min(steps_down, 2)], tuple(reasons)


def _doubts_about_roots(
    job: Timeline, cause: str, roots: Sequence[Event], coverage: Sequence[Coverage]
) -> Iterator[tuple[DoubtKind, str]]:
    if not roots:
        return
    first, status = roots[0], job.status(roots[0])
    yield from ((ruling.doubt, ruling.reason) for ruling in status.rulings if ruling.doubt)
    if cause == "none":
        return
    if all(root.from_metrics for root in roots):
        yield "cause", "only metrics show the fault, and no log line confirms it"
    elif status.weight == "vague" and not (first.from_job and job.causes[cause].sub_domain == "application"):
        yield "cause", "this error can also be caused by another fault that was not logged"
    if status.weight == "weak":
        yield "cause", "jobs often survive this error, but no more serious one was found"
    if status.blames_node and status.node is None:
        yield "place", "no log names the node"
    elif status.blames_node and first.node_assumed:
        yield "place", "no log names the node, so it is inferred from the rank or the file's path"
    if all(root.source.shared for root in roots):
        yield "place", "another job wrote to the same log, so the error may be that job's"
    if _needs_missing_kernel_log(job, first, coverage):
        yield "coverage", MISSING_KERNEL_LOG


def _doubts_about_coverage(
    job: Timeline, cause: str, coverage: Sequence[Coverage], platforms: Platforms
) -> Iterator[tuple[DoubtKind, str]]:
    background = {each.source.name for each in job.all_artifacts if each.source.format in platforms.background_formats}
    unread = [entry for entry in coverage if entry.error and entry.status in ("error", "partial")]
    looked_for_job_log = any(entry.collector in platforms.job_log_collectors for entry in coverage)
    if any(entry.source not in background for entry in unread):
        yield "coverage", "some evidence could not be read"
    elif looked_for_job_log and not job.has_job_log and cause != "none":
        yield "coverage", "the job's own log was not read"


def _blames_without_confirmation(job: Timeline, root: Event) -> bool:
    """Whether a node is blamed on one kind of evidence: the job's log, the node's logs, metrics or the scheduler.

    Another kind confirms it by showing the failure too. If the first is the job's log, the other must name the node.
    """
    if not job.blames_or_drains(root):
        return False
    kind = _kind_of_evidence(root)
    others = job.related_of_kind(lambda event: _kind_of_evidence(event) != kind)
    return not any(kind != "job" or job.status(other).node == job.status(root).node for other in others)


def _kind_of_evidence(event: Event) -> str:
    return "metrics" if event.from_metrics else event.source.log_class


def _needs_missing_kernel_log(job: Timeline, root: Event, coverage: Sequence[Coverage]) -> bool:
    """Whether a node's fault can produce the job's error, and the log that would show such a fault was not read."""
    if not root.from_job or job.is_node_fault(root):
        return False
    may_be_fault = any(cause.blames_node and "node" in job.reaches(cause.id, root) for cause in job.causes.values())
    return may_be_fault and not has_kernel_log(coverage, root.node)
