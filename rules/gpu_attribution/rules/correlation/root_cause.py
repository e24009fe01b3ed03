"""The order phase: picks the root cause, then decides which ranks and nodes it blames."""

from collections import defaultdict
from collections.abc import Iterator

from gpu_attribution.engine import Event, Phase, Ruling, Timeline, doubtful, downstream, located, noted, rule, upheld
from gpu_attribution.engine.conclude.coverage import MISSING_KERNEL_LOG, build_coverage, has_kernel_log
from gpu_attribution.engine.correlate.ruleset import rule_with_cases
from gpu_attribution.engine.correlate.timeline import cached_between_rulings, in_window, may_be_equal
from gpu_attribution.engine.correlate.tolerances import REPORTING_SLACK
from gpu_attribution.engine.dating.verdicts import CLOCK_UNDECIDED
from gpu_attribution.engine.extract.reports import MENTION
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.clock import DAY, OFFSETS, fixed_zone, offset_at
from gpu_attribution.engine.text.wording import duration
from gpu_attribution.rules.correlation.common import NOT_THE_CAUSE, OUT_OF_SCOPE, dismiss, parse_ranks, without_blame
from gpu_attribution.rules.correlation.endings import endings
from gpu_attribution.rules.correlation.failure_window import Span, failure_window
from gpu_attribution.rules.correlation.gpu_state import cannot_use_a_gpu, is_still_lost
from gpu_attribution.rules.correlation.ranking import first_faults, incident_key, is_program_bug, outranks_kill
from gpu_attribution.rules.correlation.scope.attempt import far_from_the_jobs_log, outside_the_window
from gpu_attribution.rules.correlation.scope.clocks import older_than_the_job

MENTIONED = "lead.mention"

# If the failure's time is less certain than this, a fault lies some zone's offset from it by chance.
_MAX_FAILURE_SPAN_SECONDS = 900
_MAX_WINNERS_COMPARED = 8
_RULES_THAT_JUDGE_AGE = (outside_the_window.name, far_from_the_jobs_log.name, older_than_the_job.name)
# A program that prints why it gives up, and raises nothing, does so this near to the end of its log.
_MAX_LINES_FROM_END = 100
# A worker that a launcher saw fail later than this after an error's last line failed of something else.
_MAX_ERROR_TO_EXIT_SECONDS = 15
# When this many nodes lose a link or power at once, the fault is in their switch or their rack.
MIN_NODES_FOR_SHARED_FAULT = 3
# An event with one of these tags has already been given every rank that can be named.
_RANKS_ALREADY_DECIDED = frozenset({"symmetric", "from-dumps", "names-absent"})


@rule(Phase.ORDER)
def stalled_before_the_kill(job: Timeline) -> Iterator[Ruling]:
    """If a fault had already stalled the job, the time limit or cancellation that ends it is not the cause."""
    window = failure_window(job)
    if not window.kills:
        return
    kill = window.kills[0]
    silence, signs = window.silence_before(kill), window.signs_before(kill)
    others = job.in_order(event for event in job.candidates if "kill" not in event.tags)
    faults = [event for event in others if outranks_kill(job, event, kill, silence=silence, job_failed=bool(signs))]
    if faults or signs:
        first = (faults or signs)[0]
        yield from (downstream(each, f"the job had already failed: {first.summary}", of=first) for each in window.kills)
        if not signs and first.traceback and first.rank is None and not job.tagged("peer"):
            yield doubtful(first, "the job ran on after it, until it was killed")
        return
    reason = "training was under way until the kill" if silence == 0 else "nothing had stopped the job before it"
    yield from (upheld(each, reason, ranks=()) for each in window.kills)
    yield from (dismiss(job, event, reason, NOT_THE_CAUSE, alternative=silence != 0) for event in others)
    if silence:
        sentence = f"The job logged no progress in the {duration(silence)} before it was killed, so it may have hung."
        yield noted(kill, sentence, finding="job.stalled")


@rule(Phase.ORDER)
def earliest_fault(job: Timeline) -> Iterator[Ruling]:
    """Among unrelated candidates the earliest wins. If clocks cannot separate them, the cause is `ambiguous`."""
    candidates = job.in_order(job.candidates)
    winners = first_faults(job, candidates)
    incidents = {incident_key(job, event) for event in winners}
    is_tied = len({event.cause for event in winners}) > 1
    for event in candidates:
        # One fault may have several lines, as when the job and the kernel each report it.
        same_cause = (each for each in winners[:_MAX_WINNERS_COMPARED] if event.cause == each.cause != "app.exception")
        repeats_a_winner = (may_be_equal(event.node, winner.node) for winner in same_cause)
        if incident_key(job, event) not in incidents and not any(repeats_a_winner):
            yield _rule_on_outranked(job, event, winners[0])
        elif is_tied:
            yield upheld(event, "no clock separates it from another fault")
        elif job.status(event).decided_by is None:
            yield upheld(event, "nothing earlier or deeper explains it")


def _rule_on_outranked(job: Timeline, event: Event, winner: Event) -> Ruling:
    title = job.causes[winner.cause or ""].title
    if job.weight(event) == "weak" and job.weight(winner) != "weak":
        return dismiss(job, event, f"jobs often survive it, and there is a firmer cause: {title}", NOT_THE_CAUSE)
    is_later = job.precedes(winner, event)
    reason = f"it came after the first failure: {title}" if is_later else f"there is firmer evidence for: {title}"
    # A system log shows a fault of its own. Had the winner been able to produce it, it would not be a candidate.
    is_same_part = event.node == winner.node and job.component_of(event) == job.component_of(winner)
    if is_later and (event.from_job or is_same_part):
        return downstream(event, reason, of=winner, alternative=job.weight(event) == "firm")
    return dismiss(job, event, reason, NOT_THE_CAUSE, alternative=True)


@rule(Phase.ORDER)
def coincident_in_another_zone(job: Timeline) -> Iterator[Ruling]:
    """A fault that lies exactly a time zone's offset from the failure is pointed out, if the zone was only guessed."""
    if job.scope.timezone_stated or any(map(job.is_node_fault, job.candidates)):
        return
    faults = [
        event
        for event in job.of_kind(lambda event: event.source.log_class == "node" and job.is_node_fault(event))
        if event.signature.weight == "firm"
        and event.last.time is not None
        and job.status(event).standing == "unrelated"
        and (not job.workload.nodes or job.node_of(event) in job.workload.nodes)
        and _is_zone_guessed(job, event)
    ]
    span = failure_window(job).span if faults else None
    if span is None or span[1] - span[0] > _MAX_FAILURE_SPAN_SECONDS:
        return
    for fault in faults:
        time = fault.last.time or 0
        shift = _zone_shift_into(span, time)
        if shift is None:
            continue
        if all(stamp.has_zone for stamp in fault.source.stamps):
            setting = "the zone of the job's times: give `start` and `end` in job.toml with their offsets"
        else:
            zone = fixed_zone((offset_at(fault.source.zone, time) + shift + DAY // 2) % DAY - DAY // 2)
            setting = f"the zone of {fault.source.name}: if that is {zone}, set --timezone"
        sentence = f"{fault.summary}: it lies {duration(shift)} from the failure."
        yield noted(fault, f"{sentence} Whether it is the cause depends on {setting}.", finding=CLOCK_UNDECIDED)
        for root in job.candidates:
            yield doubtful(root, "a node's fault may be the cause, if its log is in another time zone", kind="time")


def _is_zone_guessed(job: Timeline, fault: Event) -> bool:
    has_zone = fault.source.zone_stated or all(stamp.has_zone for stamp in fault.source.stamps)
    return not has_zone or job.scope.window_is_zoneless or not (job.workload.start or job.workload.end)


def _zone_shift_into(span: Span, time: float) -> int | None:
    """The offset of some time zone, east or west, that moves the time into the span."""
    earliest, latest = span[0] - REPORTING_SLACK, span[1] + REPORTING_SLACK
    shifts = (shift for offset in OFFSETS for shift in (offset, -offset))
    return next((shift for shift in shifts if shift and earliest <= time - shift <= latest), None)


@rule(Phase.ORDER)
def nothing_beneath_was_read(job: Timeline) -> Iterator[Ruling]:
    """A hang is the program's only if its node shows no fault, so confidence is lower without the kernel log."""
    hangs = [event for event in job.candidates if event.cause == "app.hang" and "awaited" in event.tags]
    if not hangs:
        return
    coverage = build_coverage(job)
    for event in hangs:
        if not has_kernel_log(coverage, event.node):
            yield doubtful(event, MISSING_KERNEL_LOG, kind="coverage")


@rule(Phase.ORDER)
def mentioned_fault(job: Timeline) -> Iterator[Ruling]:
    """A line that only mentions a fault counts if that node's own evidence shows the fault. Otherwise it is a lead."""
    mentions = [event for event in job.ever_tagged(MENTION) if _is_in_scope(job, event)]
    if not mentions:
        return
    node_faults = {(event.cause or "", event.node): event for event in job.candidates if not event.from_job}
    for event in mentions:
        cause = job.causes[(event.signature.mentioned and event.signature.mentioned.cause) or "unknown"]
        fault = node_faults.get((cause.id, event.node))
        if fault and event.node and event.from_job:
            yield downstream(event, "the node's own evidence shows the fault that this line mentions", of=fault)
        elif _is_useful_lead(job, event, cause):
            sentence = f"{event.source.name} mentions this fault, but does not report it: {event.fields['fault']}"
            # If the mention is in a system log, that log has been read, and there is nothing more to collect.
            lead = event.node if cause.blames_node and event.from_job else None
            yield noted(event, sentence, finding=MENTIONED, lead=lead)


def _is_in_scope(job: Timeline, event: Event) -> bool:
    is_allocated = event.node is None or not job.workload.nodes or job.hosts.allocated(event.node)
    return bool(is_allocated) and (in_window(event.first, job.scope) or in_window(event.last, job.scope))


def _is_useful_lead(job: Timeline, mention: Event, cause: Cause) -> bool:
    """Whether the mention is near the end of a failed job, and its fault could explain every root cause, if any."""
    if job.scope.terminal_state in ("pass", "running") or job.progress_after(mention):
        return False
    # A boot's line is a fault only by its time in a system log. Programs print the same words to give the OS's version.
    if mention.signature.mentioned and "needs-window" in mention.signature.mentioned.tags:
        return False
    return all(
        cause.blames_node and job.reaches(cause.id, root) and not job.is_node_fault(root) for root in job.candidates
    )


@rule(Phase.ORDER)
def lost_before_the_job(job: Timeline) -> Iterator[Ruling]:
    """A GPU that was lost earlier, on a node that has not booted or reset it since, ends a job that finds no GPU there.

    If the job failed of something else, or on other nodes too, the loss is a finding.
    """
    faults = job.of_kind(lambda event: event.source.log_class == "node" and event.cause and "gpu" in event.tags)
    lost = [event for event in job.in_order(faults) if _was_dismissed_as_old(job, event) and is_still_lost(job, event)]
    errors = missing_gpu_errors(job) if lost else []
    causes = _losses_that_explain(job, lost, errors) if errors else []
    for fault in lost:
        if fault in causes:
            reason = f"the job could not use its GPUs there, and {_describe_age(job, fault)}"
            yield upheld(fault, reason, weight="firm", node=job.node_of(fault))
            if not _failed_nodes(job, errors):
                yield doubtful(fault, "the job's log does not say which node lacked a GPU", kind="place")
        elif not in_window(fault.last, job.scope):
            yield noted(fault, f"{fault.summary}: {_describe_age(job, fault)}", finding=OUT_OF_SCOPE)
    if causes:
        yield from (downstream(root, "a node had lost a GPU before", of=causes[0]) for root in job.candidates)


def missing_gpu_errors(job: Timeline) -> list[Event]:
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
    faults = [fault for fault in lost if not allocation or job.node_of(fault) in allocation]
    faults = [fault for fault in faults if not failed or job.node_of(fault) in failed]
    # An error that healthy nodes have too is the job's own mistake.
    if not faults or not failed <= {job.node_of(fault) for fault in faults}:
        return []
    if any(error.cause == "gpu.memory" for error in errors):
        faults = [fault for fault in faults if fault.cause == "gpu.memory"]
    # A GPU off the bus always stops a job. Otherwise the latest loss counts, as earlier ones left the node in use.
    off_the_bus = [fault for fault in faults if job.has_kind(fault, "gpu_lost")]
    return off_the_bus or [fault for fault in faults if fault.cause == faults[-1].cause]


def _failed_nodes(job: Timeline, errors: list[Event]) -> set[str]:
    """The nodes that the errors' own lines name, or else those on which the launcher saw tasks fail."""
    if nodes := {error.node for error in errors if error.node}:
        return nodes
    exits = [ending.event for ending in endings(job).failed_first if ending.event]
    # Unless some task says that it was waiting for another, every task that exited lacked a GPU too.
    if not job.tagged("timeout", "peer") and not any(map(_can_follow_from_absent_rank, job.related)):
        exits += [event for event in job.tagged("task") if event.number("signal") is None]
    return {event.node for event in exits if event.node}


def _describe_age(job: Timeline, fault: Event) -> str:
    start, time = job.workload.start, fault.last.estimate
    age = f"{duration(start.timestamp() - time)} " if start and time is not None else ""
    return f"it was logged {age}before the job started, and no log shows a boot or a reset since"


@rule_with_cases(Phase.ORDER)
def node_is_not_at_fault(job: Timeline) -> list[Event]:
    """A root cause stands without draining its node, if the fault may lie elsewhere or the node is not known."""
    return [event for event in job.candidates if job.blames_or_drains(event)]


@node_is_not_at_fault.case
def fault_of_something_shared(job: Timeline, root: Event) -> Iterator[Ruling]:
    """Nodes that all report the same secondary error, or all lose the same service at once, are not each at fault."""
    hosts = _hosts_by_cause(job)[root.cause]
    if "shared" in root.tags and len(hosts) >= MIN_NODES_FOR_SHARED_FAULT:
        yield without_blame(root, f"{len(hosts)} nodes report it at once, which points at what they share")
    elif job.weight(root) != "firm" and len(hosts) > 1 and not hosts.get(_host_of(root)):
        yield without_blame(root, f"{len(hosts)} nodes report it, and this one shows no fault of its own")


@cached_between_rulings
def _hosts_by_cause(job: Timeline) -> defaultdict[str | None, dict[str, bool]]:
    """For each root cause that blames a node: the hosts that report it, and whether each has a firm report."""
    hosts: defaultdict[str | None, dict[str, bool]] = defaultdict(dict)
    for root in node_is_not_at_fault.select(job):
        if host := _host_of(root):
            hosts[root.cause][host] = hosts[root.cause].get(host) or job.weight(root) == "firm"
    return hosts


def _host_of(event: Event) -> str:
    """The event's node, or else the pod or container that its line names."""
    return event.node or event.fields.get("node", "")


@node_is_not_at_fault.case
def line_of_a_shared_log(job: Timeline, root: Event) -> Iterator[Ruling]:
    """A line in a log that another job also wrote to blames no node, unless it names this job."""
    if root.source.shared and root.fields.get("job") not in job.scope.job_ids:
        yield without_blame(root, "another job wrote to the same log, so the fault may be on that job's nodes")


@rule(Phase.ORDER)
def ranks_on_the_faulty_node(job: Timeline) -> Iterator[Ruling]:
    """A fault in a node's log is attributed to the ranks on that node that failed, were killed or were waited for."""
    roots = [event for event in job.candidates if event.node and event.source.log_class == "node"]
    if not roots:
        return
    ranks_by_node: defaultdict[str | None, set[int]] = defaultdict(set)
    for event in job.tagged("own-gpu", "gpu", "died", "awaited"):
        ranks_by_node[event.node].update(job.status(event).ranks)
    for root in roots:
        if ranks := ranks_by_node[root.node]:
            yield located(root, "these ranks failed on its node", ranks=ranks)


@rule(Phase.ORDER)
def ranks_of_the_error(job: Timeline) -> Iterator[Ruling]:
    """An error belongs to the ranks that raised it: those that its lines name, or the one that the launcher saw fail.

    If most ranks raised it, none is singled out. If only one node's ranks did, it began on that node.
    """
    roots = [event for event in job.candidates if event.from_job and "kill" not in event.tags]
    if not roots or any(_RANKS_ALREADY_DECIDED.intersection(root.tags) for root in roots):
        return
    relays = {(event.source, event.rank, event.task): event for event in job.tagged("names-failed")}
    rulings = [ruling for root in roots if (ruling := _relayed(job, root, relays))] if relays else []
    if not rulings and not any(job.status(root).ranks for root in roots):
        rulings = list(_named_by_the_launcher(job, roots))
    yield from rulings
    ranks = {root: job.status(root).ranks for root in roots}
    ranks |= {ruling.event: ruling.ranks for ruling in rulings if ruling.ranks}
    if _are_most_ranks(job, set().union(*ranks.values())):
        yield from (located(root, "most ranks raised it, so none stands out", ranks=()) for root in roots)


def _relayed(job: Timeline, root: Event, relays: dict[tuple[Source, int | None, int | None], Event]) -> Ruling | None:
    """When a distributed checkpoint fails, every rank prints the errors of the ranks that failed, and names them."""
    relay = relays.get((root.source, root.rank, root.task))
    if not relay or not (root is relay or job.logged_before(relay, root)):
        return None
    failed = parse_ranks(relay.fields["failed"])
    node = job.placement.common_node(failed)
    return located(root, "the line above it names the ranks that failed", ranks=failed, node=node)


def _named_by_the_launcher(job: Timeline, roots: list[Event]) -> Iterator[Ruling]:
    if job.placement.tasks_are_ranks and all(root.task is not None for root in roots):
        yield from (located(root, "srun's tasks are the ranks", ranks=(root.task or 0,)) for root in roots)
        return
    failed = _failed_of(job, roots)
    ranks, nodes = set(map(endings(job).rank_of, failed)), {report.node for report in failed}
    rank = ranks.pop() if len(ranks) == 1 else None
    node = nodes.pop() if len(nodes) == 1 else None
    printed_once = all(root.count == 1 for root in roots) and len({(root.task, root.node) for root in roots}) == 1
    for root in roots:
        if job.has_kind(root, "node_lost") or root.cause == "scheduler.health_check":
            continue
        if printed_once and rank is not None:
            yield located(root, f"the launcher saw only rank {rank} fail", ranks=(rank,))
        if node and root.node is None:
            yield located(root, f"the launcher saw a worker fail only on {node}", node=node)
            if job.status(root).blames_node:
                yield doubtful(root, "the node is taken from the launcher's summary", kind="place")


def _failed_of(job: Timeline, errors: list[Event]) -> list[Event]:
    """The launchers' reports of the workers that the errors may have ended."""
    reports = [ending.event for ending in endings(job).failed_first if ending.event]
    # A worker with a broken GPU may be slow to exit, so the order of the reports must not decide which node is blamed.
    if any(error.last.latest is None or job.blames_or_drains(error) for error in errors):
        return reports
    deadline = max(error.last.latest or 0 for error in errors) + _MAX_ERROR_TO_EXIT_SECONDS
    return [report for report in reports if (report.first.earliest or 0) <= deadline] or reports


def _are_most_ranks(job: Timeline, raisers: set[int]) -> bool:
    """Whether the error is every rank's. The launcher stops the slower ranks before they can print it."""
    world = job.placement.known_ranks
    if len(raisers) < 2 or 2 * len(raisers) <= world:
        return False
    others = (endings(job).of(rank) for rank in range(world) if rank not in raisers)
    return all(ending.kind != "aborted" for ending in others)
