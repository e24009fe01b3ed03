"""How sure a verdict is: it starts high, and each kind of doubt lowers it once. See docs/reference/diagnosis.md."""

from collections.abc import Iterator, Sequence

from gpu_attribution.engine.conclude.coverage import has_kernel_log
from gpu_attribution.engine.correlate.rulings import DoubtKind
from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.diagnosis import Confidence, Coverage
from gpu_attribution.engine.model.events import Event

_LEVELS: tuple[Confidence, ...] = ("high", "medium", "low")
_OWN_LOGS = ("job_files", "pod_logs")
_BESIDE_THE_VERDICT = ("topology",)


def rate_confidence(
    job: Timeline, cause: str, roots: Sequence[Event], coverage: Sequence[Coverage]
) -> tuple[Confidence, tuple[str, ...]]:
    if cause == "unknown":
        return "low", ("the evidence does not show a cause",)
    if cause == "ambiguous":
        return "low", ("the evidence does not order the candidates",)
    doubts = [*(_doubts_of_root(job, cause, roots, coverage) if roots else ()), *_gaps(job, cause, coverage)]
    reasons = list(dict.fromkeys(reason for _, reason in doubts))
    steps = len({kind for kind, _ in doubts}) + bool(roots and job.weight(roots[0]) == "weak")
    if any(_blames_alone(job, root) for root in roots):
        reasons.append("only one kind of evidence points at the node")
        steps = max(steps, 1)
    return _LEVELS[min(steps, 2)], tuple(reasons)


def _doubts_of_root(
    job: Timeline, cause: str, roots: Sequence[Event], coverage: Sequence[Coverage]
) -> Iterator[tuple[DoubtKind, str]]:
    lead, status = roots[0], job.status(roots[0])
    yield from ((ruling.doubt, ruling.reason) for ruling in status.rulings if ruling.doubt)
    if all(root.from_metrics for root in roots):
        yield "cause", "only metrics show the fault, and no log line confirms it"
    elif status.weight == "vague" and not (lead.from_job and job.causes[cause].sub_domain == "application"):
        yield "cause", "the root line can be the echo of a deeper fault"
    if status.weight == "weak":
        yield "cause", "jobs often survive the root line, and nothing firmer was found"
    if status.blames_node and (status.node is None or lead.node_assumed):
        yield "place", "the node is assumed, from a rank or a path" if status.node else "no log names the node"
    if all(root.source.shared for root in roots):
        yield "place", "another job wrote to the same log, so the root line may be that job's"
    if _lacks_kernel_log(job, lead, coverage):
        yield "coverage", "a node fault can produce this, and the node's kernel log was not read up to the failure"


def _gaps(job: Timeline, cause: str, coverage: Sequence[Coverage]) -> Iterator[tuple[DoubtKind, str]]:
    beside = {each.source.name for each in job.all_artifacts if each.source.format in _BESIDE_THE_VERDICT}
    if any(entry.error and entry.status in ("error", "partial") and entry.source not in beside for entry in coverage):
        yield "coverage", "some evidence could not be read"
    elif not job.has_job_log and cause != "none" and any(entry.collector in _OWN_LOGS for entry in coverage):
        yield "coverage", "the job's own log was not read"


def _blames_alone(job: Timeline, root: Event) -> bool:
    """Whether a node is blamed on one witness: the job's log, the node's logs, its metrics or the scheduler.

    A second witness must show the failure too. Only if the first is the job's log must the second name the node.
    """
    status = job.status(root)
    if not (status.blames_node or status.drain):
        return False
    witness = _witness(root)
    others = job.related_of_kind(lambda event: _witness(event) != witness)
    return not any(witness != "job" or job.status(other).node == status.node for other in others)


def _witness(event: Event) -> str:
    return "metrics" if event.from_metrics else event.source.log_class


def _lacks_kernel_log(job: Timeline, root: Event, coverage: Sequence[Coverage]) -> bool:
    if not root.from_job or job.is_node_fault(root):
        return False
    if not any(cause.blames_node and "node" in job.reaches(cause.id, root) for cause in job.causes.values()):
        return False
    return not has_kernel_log(coverage, root.node)
