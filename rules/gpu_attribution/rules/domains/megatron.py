"""Rules for Megatron's reruns of a step with a bad result. A rerun never proves which GPU computed wrongly."""

from collections.abc import Iterator
from math import isclose, isfinite

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, derived, downstream, noted, rule
from gpu_attribution.rules.correlation.common import ranks_of

# Megatron compares exactly by default, but kernels that add in any order may differ by up to this share.
_MAX_ROUNDING_ERROR = 0.01
_MAX_LEADS = 8


@rule(Phase.DOWNSTREAM)
def rerun_was_bad_too(job: Timeline) -> Iterator[Ruling]:
    """A rerun that differs only by rounding, or is not finite either, shows no fault of a GPU."""
    differing = [event for event in job.candidates if "rerun-differed" in event.tags]
    if not differing or not _reruns_were_bad_too(job):
        return
    reason = "the rerun's result differs only by rounding, or is not finite either"
    ruling = derived(
        differing[0],
        reason,
        name="rerun-bad-too",
        cause="app.numerics",
        summary="the bad result came again when the step was rerun",
        ranks=ranks_of(differing),
    )
    yield ruling
    yield from (downstream(event, reason, of=ruling.event) for event in differing)


def _reruns_were_bad_too(job: Timeline) -> bool:
    compared = job.ever_tagged("rerun-compared")
    return bool(compared) and not any(map(_rerun_was_good, compared))


def _rerun_was_good(comparison: Event) -> bool:
    try:
        rerun, initial = float(comparison.fields["rerun"]), float(comparison.fields["initial"])
    except ValueError:  # a program may compare anything, with a tolerance of its own
        return True
    return isfinite(rerun) and not isclose(rerun, initial, rel_tol=_MAX_ROUNDING_ERROR)


@rule(Phase.DOWNSTREAM)
def where_the_bad_result_was_computed(job: Timeline) -> Iterator[Ruling]:
    """The GPU that reports a "persistent error" gave the good result. The suspect ran that rank in the run before."""
    # In a log that two runs share, the report comes after the first run's launcher gave up.
    reports = job.in_order(job.tagged("second-gpu"))
    if not reports or _reruns_were_bad_too(job):
        return
    # `ever_tagged` includes the lines of an earlier attempt that wrote to the same log.
    earlier = {_step(event): event.node for event in job.ever_tagged("rerun-repeated")}
    for report in reports:
        node = earlier.get(_step(report))
        where = node or f"the node that ran rank {report.rank} in the run before"
        ruling = derived(
            report,
            "the result was bad twice on one GPU, and good on another",
            name="bad-on-one-gpu",
            cause="gpu.silent_corruption",
            summary=f"iteration {report.fields['iteration']} came out badly only on {where}",
            weight="vague",
            node=node,
            ranks=ranks_of([report]),
            tags=("rerun-differed",),
        )
        yield ruling
        yield downstream(report, "this GPU gave the good result", of=ruling.event)
        if report is reports[0]:
            bad_results = (event for event in job.candidates if event.cause == "app.numerics")
            yield from (downstream(event, "another GPU gave a good result", of=ruling.event) for event in bad_results)


@rule(Phase.DOWNSTREAM)
def nodes_whose_rerun_differed(job: Timeline) -> Iterator[Ruling]:
    """A node whose result did not reproduce is a lead, also if training went on."""
    differing = [event for event in job.ever_tagged("rerun-differed") if event.node and "second-gpu" not in event.tags]
    if not differing or _reruns_were_bad_too(job):
        return
    by_node = {event.node: event for event in job.in_order(differing)}
    # A value that many nodes report has spread to them from one that the log does not single out.
    if len(by_node) > _MAX_LEADS:
        return
    for node, event in by_node.items():
        sentence = f"A bad result on {node} did not reproduce: test that node first, though another may have sent it."
        yield noted(event, sentence, finding="lead.rerun_differed", lead=node)


def _step(event: Event) -> tuple[int | None, str | None]:
    return event.rank, event.fields.get("iteration")
