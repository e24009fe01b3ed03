"""A log that another job also wrote to may hold that job's faults, on that job's nodes."""

from collections.abc import Iterator

from gpu_attribution.engine import Phase, Ruling, Timeline, rule, upheld


@rule(Phase.ORDER)
def line_of_a_shared_log(job: Timeline) -> Iterator[Ruling]:
    """A line in a log that another job shared blames no node, unless it names this job."""
    for event in job.candidates:
        status = job.status(event)
        own = event.fields.get("job") in job.scope.job_ids
        if event.source.shared and (status.blames_node or status.drain) and not own:
            reason = "another job wrote to the same log, so the fault may be on that job's nodes"
            yield upheld(event, reason, blames_node=False, drain=False)
