"""`attribution check`: tests each configured backend with recent jobs, and says what to fix."""

import contextlib
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain, islice

from gpu_attribution.blueprint.collectors.runner import Collected, collect
from gpu_attribution.blueprint.collectors.search_patterns import launch_pattern
from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Request, Scheduler, traits_of, with_nodes
from gpu_attribution.blueprint.core.errors import ConfigError, StoreError
from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.evidence import excerpts
from gpu_attribution.blueprint.features.alerts.commands import check_alerts
from gpu_attribution.blueprint.fleet.racks.status import check_racks
from gpu_attribution.blueprint.outputs.registry import build_outputs
from gpu_attribution.blueprint.schedulers.kueue.scheduler import check_kueue
from gpu_attribution.blueprint.schedulers.routing import cursor_name
from gpu_attribution.blueprint.schedulers.slurm.checks import check_slurm
from gpu_attribution.blueprint.schedulers.slurm.scheduler import Slurm
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.outbox import undelivered
from gpu_attribution.blueprint.store.sweeps import Sweeps
from gpu_attribution.engine import Coverage, Workload
from gpu_attribution.engine.text.clock import parse_zone
from gpu_attribution.engine.text.wording import duration, listed, natural_order, plural, printable

_MAX_RECENT_JOBS = 50
_LOOK_BACKS = (timedelta(hours=1), timedelta(days=1), timedelta(days=7))
_MAX_NODES_PER_JOB = 16
_STALE_SWEEP_SECONDS = 3 * 3600
_GENERAL_FIXES = {"Permission denied": "Run as a user who may read them, or give the service CAP_DAC_READ_SEARCH."}
_MAX_CLOCK_JOBS = 5
_MAX_CLOCK_NODES = 256
# A line takes a moment to reach a log on another host.
_CLOCK_TOLERANCE_SECONDS = 120
# Zones differ by whole quarters of an hour.
_ZONE_STEP_SECONDS = 900
_MIN_ZONE_GAP_SECONDS = 1800
# A log's name, and by how many seconds its dates are ahead.
_Offset = tuple[str, float]


def run_checks(pipeline: Pipeline) -> Iterator[Check]:
    config = pipeline.config
    yield Check("rules", "ok", f"{plural(len(pipeline.ruleset.signatures), 'signature')}; times are in {config.zone()}")
    yield from _catching_errors("store", lambda: _check_store(pipeline))
    recent: list[Attempt] = []
    for scheduler in pipeline.scheduler.swept:
        yield from _check_scheduler(pipeline, scheduler, recent)
    for name in pipeline.collectors:
        yield from _check_collector(pipeline, name, recent)
    if not any("node_logs" in traits_of(collector).reads for collector, _ in pipeline.collectors.values()):
        fix = "Set files.node_logs or [loki]: without kernel logs, most hardware faults cannot be named."
        yield Check("node logs", "warning", "no source of kernel logs is configured", fix)
    yield from _catching_errors("racks", lambda: check_racks(config))
    yield from _catching_errors("engine", lambda: pipeline.remote.check() if pipeline.remote else ())
    yield from _catching_errors("outputs", lambda: _check_outputs(pipeline))
    if config.alerts.webhooks:
        yield from _catching_errors("alerts", lambda: check_alerts(pipeline))


def _check_collector(pipeline: Pipeline, name: str, recent: Sequence[Attempt]) -> Iterator[Check]:
    """Runs the collector's own `check(recent)`, or else tries it on the recent jobs."""
    collector, _ = pipeline.collectors[name]
    served = [each for each in recent if traits_of(collector).serves(each.workload.scheduler)]
    check = getattr(collector, "check", None) or partial(_check_by_collecting, pipeline, name)
    yield from _catching_errors(name, lambda: check(served))
    with contextlib.suppress(BackendError):  # the check above has reported a failing backend
        yield from _check_clocks(pipeline, name, served)


def _catching_errors(subject: str, checks: Callable[[], Iterable[Check]]) -> Iterator[Check]:
    try:
        yield from checks()
    except (BackendError, StoreError, ConfigError) as error:
        fix = "Check database_url, and that this user may write there." if subject == "store" else None
        yield Check(subject, "failed", str(error), fix)
    except Exception as error:  # a site's connector may raise anything
        yield Check(subject, "failed", f"{type(error).__name__}: {error}")


def _check_scheduler(pipeline: Pipeline, name: str, all_recent: list[Attempt]) -> Iterator[Check]:
    """Checks a scheduler, and adds its recent jobs to `all_recent` if it answers."""
    scheduler, checks = pipeline.scheduler[name], list[Check]()
    if isinstance(scheduler, Slurm):
        checks += check_slurm(scheduler)
    elif name == KUEUE:
        checks += _catching_errors(name, lambda: check_kueue(pipeline.scheduler.kueue.api))
    yield from checks
    if not (checks and checks[0].status == "failed"):
        recent: list[Attempt] = []
        yield from _catching_errors("recent jobs", lambda: _find_recent_jobs(scheduler, recent))
        all_recent += recent


def _check_store(pipeline: Pipeline) -> Iterator[Check]:
    database = Database(pipeline.config.database())
    database.probe_writing()
    yield Check("store", "ok", database.name)
    sweeps = Sweeps(database)
    waiting, parked = sweeps.backlog()
    for name in pipeline.scheduler.swept:
        if cursor := sweeps.cursor(cursor_name(pipeline.config, name)):
            behind = time.time() - cursor.swept_until
            fix = "See that its cron job or unit runs." if behind > _STALE_SWEEP_SECONDS else None
            summary = f"{name} is {duration(behind)} behind; {waiting:,} to try again"
            yield Check("sweep", "warning" if fix else "ok", summary, fix)
    if parked:
        yield Check("parked", "warning", f"{plural(parked, 'job')} failed every try", "`attribution parked` says why.")
    if pipeline.config.workers.enabled:
        from gpu_attribution.blueprint.store.queue import WorkQueue

        state = WorkQueue(database).state(pipeline.config.workers.stalled_after.total_seconds())
        waiting = state.asked + state.swept
        summary = f"{state.workers} alive; {waiting:,} jobs wait, the oldest for {duration(state.lag)}"
        fix = None if state.workers else "Start `attribution worker`."
        yield Check("workers", "failed" if fix else "ok", summary, fix)
    for name, count in undelivered(database).items():
        fix = "The next sweep offers them again."
        yield Check(f"output {name}", "warning", f"{count:,} diagnoses wait for it", fix)


def _find_recent_jobs(scheduler: Scheduler, recent: list[Attempt]) -> Iterator[Check]:
    """Fills `recent` with the jobs that ended last, newest first, and warns if there are none."""
    now, chosen = datetime.now(UTC), set[tuple[object, ...]]()

    def wanted(workload: Workload) -> bool:
        if workload.start and len(chosen) < _MAX_RECENT_JOBS:
            chosen.add((workload.cluster, workload.id, workload.start))
        return (workload.cluster, workload.id, workload.start) in chosen

    for look_back in _LOOK_BACKS:
        chosen.clear()
        ended = scheduler.ended(now - look_back, now, wanted)
        recent[:] = islice((each for each in ended if wanted(each.workload)), _MAX_RECENT_JOBS)
        if len(recent) == _MAX_RECENT_JOBS:
            break
    recent.sort(key=lambda attempt: attempt.workload.end or now, reverse=True)
    if not recent:
        fix = "Run a job, then run this check again."
        yield Check("recent jobs", "warning", "none ended in the last week, so no log was tried", fix)


def _check_by_collecting(pipeline: Pipeline, name: str, recent: Sequence[Attempt]) -> Iterator[Check]:
    """Collects for the recent jobs as a diagnosis would, and reports for how many that worked."""
    if not recent:
        return
    traits = traits_of(pipeline.collectors[name][0])
    if traits.reads == ("node_logs",):
        recent = [with_nodes(each, each.workload.nodes[:_MAX_NODES_PER_JOB]) for each in recent]
    collect_one = partial(collect, {name: pipeline.collectors[name]}, timezone=pipeline.config.zone())
    with ThreadPoolExecutor(len(recent)) as pool:
        results = list(pool.map(collect_one, recent))
    read = sum(bool(result.items) for result in results)
    summary = f"can read the {traits.label} of {read} of {plural(len(recent), 'recent job')} ({read / len(recent):.0%})"
    entries = chain.from_iterable(result.coverage for result in results)
    missing = sorted({node for entry in entries for node in entry.missing_nodes})
    if read == len(recent) and not missing:
        yield Check(name, "ok", summary)
        return

    known_fixes = {**_GENERAL_FIXES, **traits.fixes}
    problems = _group_problems(results, known_fixes)
    fixes = [known_fixes[kind] for kind in problems if kind in known_fixes]
    for group in list(problems.values())[:3]:
        example = ": ".join(filter(None, (group[0].source, group[0].error)))
        summary += f"; {len(group)} like {example}"
    if missing:
        summary += f"; nothing for {listed(missing)}"
        if traits.missing_nodes_fix:
            fixes.append(traits.missing_nodes_fix)
    may_be_in_loki = traits.reads_only_job_logs and pipeline.config.loki
    yield Check(name, "warning" if read or may_be_in_loki else "failed", summary, " ".join(fixes) or None)


def _group_problems(results: Iterable[Collected], kinds: Collection[str]) -> dict[str, list[Coverage]]:
    """Groups the first error of each job that gave nothing by the kind that it contains, most frequent first."""
    groups: defaultdict[str, list[Coverage]] = defaultdict(list)
    for result in results:
        entry = next((entry for entry in result.coverage if entry.error), None)
        if entry and entry.error and not result.items:
            groups[next((kind for kind in kinds if kind in entry.error), entry.error)].append(entry)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _check_outputs(pipeline: Pipeline) -> Iterator[Check]:
    for name, output in build_outputs(pipeline.config).items():
        if hasattr(output, "check"):
            yield from output.check()
        else:
            yield Check(f"output {name}", "ok", "loaded; nothing was sent to it")


def _check_clocks(pipeline: Pipeline, name: str, recent: Sequence[Attempt]) -> Iterator[Check]:
    """Checks a collector that has `clock_offsets(request)`, which yields each log's name and offset."""
    collector, settings = pipeline.collectors[name]
    ran = [each for each in recent if each.workload.start and each.workload.nodes]
    measure = getattr(collector, "clock_offsets", None)
    if not (ran and measure):
        return
    nodes = tuple(dict.fromkeys(node for each in ran for node in each.workload.nodes))[:_MAX_CLOCK_NODES]
    now, zone = datetime.now(UTC), pipeline.config.zone()
    attempt = with_nodes(ran[0], nodes)
    request = Request(attempt=attempt, start=now, end=now, timezone=zone, deadline=time.monotonic() + settings.timeout)
    offsets = list(measure(request))
    for each in ran[:_MAX_CLOCK_JOBS]:
        offsets += _launch_offsets(pipeline, name, each)
    yield from _report_offsets(f"{name} clocks", offsets, zone)


def _launch_offsets(pipeline: Pipeline, name: str, attempt: Attempt) -> Iterator[_Offset]:
    """slurmd logs a job's steps while the job runs, so such a line dated outside that time shows a wrong clock."""
    workload, zone = attempt.workload, pipeline.config.zone()
    pattern = launch_pattern(attempt)
    if not (workload.start and workload.end and pattern):
        return
    start, end = workload.start.timestamp(), workload.end.timestamp()
    launch = re.compile(pattern.encode())
    few = with_nodes(attempt, workload.nodes[:_MAX_NODES_PER_JOB])
    collector, settings = pipeline.collectors[name]
    if measure := getattr(collector, "launch_offsets", None):
        deadline = time.monotonic() + settings.timeout
        request = Request(attempt=few, start=workload.start, end=workload.end, timezone=zone, deadline=deadline)
        yield from measure(request)
        return
    for item in collect({name: pipeline.collectors[name]}, few, zone).items:
        if not item.header.node:
            continue
        prefixes = pipeline.ruleset.prefixes(parse_zone(item.header.timezone or zone), start)
        for block in excerpts.read_masked(item):
            if found := launch.search(block):
                dated = prefixes.time_of(block[block.rfind(b"\n", 0, found.start()) + 1 : found.end()])
                if dated and not start <= dated <= end:
                    yield item.header.source, dated - start
                break


def _report_offsets(subject: str, offsets: Iterable[_Offset], zone: str) -> Iterator[Check]:
    worst = dict(sorted(offsets, key=lambda offset: abs(offset[1])))
    wrong = {log: worst[log] for log in sorted(worst, key=natural_order) if abs(worst[log]) > _CLOCK_TOLERANCE_SECONDS}
    if worst and not wrong:
        yield Check(subject, "ok", f"the dates in {plural(len(worst), 'log')} agree with the scheduler's")
    if zoned := {log: seconds for log, seconds in wrong.items() if _is_zone_difference(seconds)}:
        fix = f"Set `timezone` (now {zone}) to the zone of the nodes' logs, or have them logged with an offset."
        yield Check(subject, "warning", f"in another time zone than the scheduler's: {_describe(zoned)}", fix)
    if skewed := {log: seconds for log, seconds in wrong.items() if not _is_zone_difference(seconds)}:
        fix = "Synchronise those nodes' clocks (NTP). A log that is behind may also just arrive that late."
        yield Check(subject, "warning", f"on a clock that disagrees with the scheduler's: {_describe(skewed)}", fix)


def _is_zone_difference(seconds: float) -> bool:
    whole = round(seconds / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
    return abs(whole) >= _MIN_ZONE_GAP_SECONDS and abs(seconds - whole) <= _CLOCK_TOLERANCE_SECONDS


def _describe(offsets: dict[str, float]) -> str:
    phrases = []
    for log, seconds in offsets.items():
        phrases.append(f"{printable(log)} is {duration(abs(seconds))} {'ahead' if seconds > 0 else 'behind'}")
    return listed(phrases, 8)
