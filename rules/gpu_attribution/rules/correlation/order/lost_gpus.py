"""The order rule for a GPU that was lost before the job started, and was still lost during it."""

from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, downstream, noted, rule, upheld
from gpu_attribution.engine.correlate.timeline import in_window
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.common import OUT_OF_SCOPE, failed_workers, has_kind, node_of, signal_of
from gpu_attribution.rules.correlation.failure_window import failure_window
from gpu_attribution.rules.correlation.gpu_state import cannot_use_a_gpu, is_still_lost
from gpu_attribution.rules.correlation.ranking import is_program_bug
from gpu_attribution.rules.correlation.scope.attempt import far_from_the_jobs_log, outside_the_window
from gpu_attribution.rules.correlation.scope.clocks import older_than_the_job

_RULES_THAT_JUDGE_AGE = (outside_the_window.name, far_from_the_jobs_log.name, older_than_the_job.name)
# A program that prints why it gives up, and raises nothing, does so this near to the end of its log.
_MAX_LINES_FROM_END = 100


@rule(Phase.ORDER)
def lost_before_the_job(job: Timeline) -> Iterator[Ruling]:
    """A GPU that was lost earlier, on a node that has not booted or reset it since, ends a job that finds no GPU there.

    If the job failed of something else, or on other nodes too, the loss is a finding.
    """
    faults = job.of_kind(lambda event: event.source.log_class == "node" and event.cause and "gpu" in event.tags)
    lost = [event for event in job.in_order(faults) if _was_dismissed_as_old(job, event) and is_still_lost(job, event)]
    errors = _missing_gpu_errors(job) if lost else []
    causes = _losses_that_explain(job, lost, errors) if errors else []
    for fault in lost:
        if fault in causes:
            reason = f"the job could not use its GPUs there, and {_describe_age(job, fault)}"
            yield upheld(fault, reason, weight="firm", node=node_of(job, fault))
            if not _failed_nodes(job, errors):
                yield doubtful(fault, "the job's log does not say which node lacked a GPU", kind="place")
        elif not in_window(fault.last, job.scope):
            yield noted(fault, f"{fault.summary}: {_describe_age(job, fault)}", finding=OUT_OF_SCOPE)
    if causes:
        yield from (downstream(root, "a node had lost a GPU before", of=causes[0]) for root in job.candidates)


def lacked_gpus(job: Timeline) -> bool:
    """Whether the job failed because it could not find or use its GPUs."""
    return bool(_missing_gpu_errors(job))


def _missing_gpu_errors(job: Timeline) -> list[Event]:
    """The lines in which the job lacks a GPU; none if it failed of something else."""
    errors = [event for event in job.related if cannot_use_a_gpu(job, event)]
    error_set = set(errors)
    if not all(root in error_set or _can_follow_from_absent_rank(root) for root in job.candidates):
        return []
    # PyTorch only warns that CUDA did not start, and the program may then die of a mistake of its own.
    others = (each for each in job.consequences if each.from_job and each.cause and each not in error_set)
    only_warnings = all("Warning: " in error.last.text for error in errors)
    if only_warnings and any(is_program_bug(job, each) or each.cause == "app.environment" for each in others):
        return []
    if errors or job.progress or job.scope.terminal_state not in ("fail", "unknown"):
        return errors
    messages = (fact for fact in job.facts if "found-no-gpu" in fact.tags and fact.from_job)
    return [fact for fact in messages if fact.source.lines_read - fact.last.line <= _MAX_LINES_FROM_END]


def _can_follow_from_absent_rank(error: Event) -> bool:
    return error.cause in ("app.hang", "unknown") or error.name.startswith("rendezvous-")


def _was_dismissed_as_old(job: Timeline, fault: Event) -> bool:
    ruling = job.status(fault).decided_by
    if ruling is None or ruling.rule not in _RULES_THAT_JUDGE_AGE:
        return False
    log_end = failure_window(job).log_end
    is_after_the_job = not job.workload.start and log_end and (fault.first.time or 0) > log_end
    return not is_after_the_job


def _losses_that_explain(job: Timeline, lost: list[Event], errors: list[Event]) -> list[Event]:
    allocation, failed = job.workload.nodes, _failed_nodes(job, errors)
    faults = [fault for fault in lost if not allocation or node_of(job, fault) in allocation]
    faults = [fault for fault in faults if not failed or node_of(job, fault) in failed]
    # An error that healthy nodes have too is the job's own mistake.
    if not faults or not failed <= {node_of(job, fault) for fault in faults}:
        return []
    if any(error.cause == "gpu.memory" for error in errors):
        faults = [fault for fault in faults if fault.cause == "gpu.memory"]
    # A GPU off the bus always stops a job. Otherwise the latest loss counts, as earlier ones left the node in use.
    off_the_bus = [fault for fault in faults if has_kind(job, fault, "gpu_lost")]
    return off_the_bus or [fault for fault in faults if fault.cause == faults[-1].cause]


def _failed_nodes(job: Timeline, errors: list[Event]) -> set[str]:
    """The nodes that the errors' own lines name, or else those on which the launcher saw tasks fail."""
    if nodes := {error.node for error in errors if error.node}:
        return nodes
    exits = failed_workers(job)
    # Unless some task says that it was waiting for another, every task that exited lacked a GPU too.
    if not job.tagged("timeout", "peer") and not any(map(_can_follow_from_absent_rank, job.related)):
        exits += [event for event in job.tagged("task") if signal_of(event) is None]
    return {event.node for event in exits if event.node}


def _describe_age(job: Timeline, fault: Event) -> str:
    start, time = job.workload.start, fault.last.estimate
    age = f"{duration(start.timestamp() - time)} " if start and time is not None else ""
    return f"it was logged {age}before the job started, and no log shows a boot or a reset since"
