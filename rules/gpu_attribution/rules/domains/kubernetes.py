"""Scope, recovery and teardown on Kubernetes, whose record can show them when the job's own logs are gone."""

from collections.abc import Iterator
from datetime import datetime
from math import inf

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, downstream, rule, unrelated, upheld
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.recovery import SURVIVED
from gpu_attribution.rules.correlation.scope import OUT_OF_SCOPE
from gpu_attribution.rules.correlation.signs import KUBERNETES, recorded, set_aside, standing_kills, times_of

# A restart that fails sooner may have failed for what brought it about.
_SURELY_RESTARTED = 600
# A kubelet that is restarted is back within this.
_SHORT_SILENCE = 120
# A node may log a fault this long after the pod that it ended.
_AFTER_A_POD = 60
_CLOCK_SLACK = 5


@rule(Phase.SCOPE)
def printed_by_a_pod(job: Timeline) -> Iterator[Ruling]:
    """A pod may print anything about a node. Where there is Kubernetes' own record, only that says a node was lost."""
    if not any(source.format == KUBERNETES for source in job.sources):
        return
    for event in job.related:
        about_a_node = not {"node-status", "not-ready", "disrupted"}.isdisjoint(event.tags)
        if about_a_node and event.cause == "host.down" and event.source.log_class == "job":
            yield unrelated(event, "the job printed it, and only Kubernetes' own record tells a node's state")


@rule(Phase.SCOPE)
def while_no_pod_was_there(job: Timeline) -> Iterator[Ruling]:
    """A node's logs and metrics count only for the time that the job had a pod there."""
    stays, unknown = recorded(job, "stay"), recorded(job, "stay-unknown")
    for event in job.related if stays else ():
        if event.source.log_class != "node" and not event.from_metrics:
            continue
        if event.node in stays and not any(_during(stay, event) for stay in stays[event.node]):
            yield set_aside(job, event, f"the job had no pod on {event.node} then", OUT_OF_SCOPE)
        elif event.node in unknown and job.status(event).standing == "candidate":
            reason = f"nothing shows that the job still had a pod on {event.node}"
            yield upheld(event, reason, blames_node=False, drain=False)
            yield doubtful(event, reason, weight="weak")


def _during(stay: Event, event: Event) -> bool:
    until = stay.fields.get("until")
    opens = _time(stay) - _CLOCK_SLACK
    closes = datetime.fromisoformat(until).timestamp() + _AFTER_A_POD + event.signature.lag if until else inf
    return any((at.latest or inf) >= opens and (at.earliest or 0) <= closes for at in event.occurrences)


@rule(Phase.RECOVERY)
def node_came_back(job: Timeline) -> Iterator[Ruling]:
    """Containers run on while their kubelet is silent. A node that is ready again, with its pods, ended nothing."""
    end = job.workload.end.timestamp() if job.workload.end else float("inf")
    returns, disruptions = recorded(job, "node-ready"), recorded(job, "disrupted")
    for event in job.tagged("not-ready"):
        left = _time(event)
        back = min((time for time in times_of(returns[event.node]) if time >= left), default=inf)
        lost_a_pod = any(_came_of_the_absence(each, left, back) for each in disruptions[event.node])
        if back < max(end, left + _SHORT_SILENCE) and not lost_a_pod:
            yield set_aside(job, event, "the node was ready again, and had kept its pods", SURVIVED, alternative=True)


def _came_of_the_absence(disruption: Event, left: float, back: float) -> bool:
    """A pod is evicted while its node is away; what the kubelet lost, it finds soon after its return."""
    closes = back + (_CLOCK_SLACK if "kill" in disruption.tags else _SHORT_SILENCE)
    return any(left <= time <= closes for time in times_of([disruption]))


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


def _time(event: Event) -> float:
    return event.last.time or 0
