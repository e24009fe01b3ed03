"""Recovery and teardown on Kubernetes, whose record can show them when the job's own logs are gone."""

from collections import defaultdict
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, downstream, rule
from gpu_attribution.engine.wording import duration
from gpu_attribution.rules.general.recovery import SURVIVED
from gpu_attribution.rules.general.signs import set_aside, standing_kills

# A restart that fails sooner may have failed for what brought it about.
_SURELY_RESTARTED = 600
# A kubelet that is restarted is back within this.
_SHORT_SILENCE = 120


@rule(Phase.RECOVERY)
def node_came_back(job: Timeline) -> Iterator[Ruling]:
    """Containers run on while their kubelet is silent. A node that is ready again, with its pods, ended nothing."""
    end = job.workload.end.timestamp() if job.workload.end else float("inf")
    returns, disruptions = _times_by_node(job, "node-ready"), _times_by_node(job, "disrupted")
    for event in job.tagged("not-ready"):
        left = _time(event)
        back = any(left <= time < max(end, left + _SHORT_SILENCE) for time in returns[event.node])
        if back and not any(time >= left for time in disruptions[event.node]):
            yield set_aside(job, event, "the node was ready again, and had kept its pods", SURVIVED, alternative=True)


@rule(Phase.RECOVERY)
def pods_were_restarted(job: Timeline) -> Iterator[Ruling]:
    """What came before every container was started anew did not end a job that then ran on."""
    restart = max((_time(fact) for fact in job.facts if "all-restarted" in fact.tags), default=None)
    if restart is None:
        return
    ran_on = job.workload.end.timestamp() - restart if job.workload.end else None
    if ran_on is None or ran_on > _SURELY_RESTARTED:
        reason = "the job was restarted after it" + (f", and ran for another {duration(ran_on)}" if ran_on else "")
        for event in job.related:
            if event.last.latest is not None and event.last.latest <= restart:
                yield set_aside(job, event, reason, SURVIVED)


@rule(Phase.TEARDOWN)
def out_of_memory_while_stopping(job: Timeline) -> Iterator[Ruling]:
    """A container that is told to stop may run out of memory as it saves its state."""
    for kill in standing_kills(job)[:1]:
        for event in job.tagged("oom-killed"):
            if job.precedes(kill, event):
                yield downstream(event, f"it came after the kill: {kill.summary}", of=kill)


def _times_by_node(job: Timeline, tag: str) -> defaultdict[str | None, list[float]]:
    """Also those after the job's window."""
    times: defaultdict[str | None, list[float]] = defaultdict(list)
    for event in job.events:
        if tag in event.tags:
            times[event.node].append(_time(event))
    return times


def _time(event: Event) -> float:
    return event.last.time or 0
