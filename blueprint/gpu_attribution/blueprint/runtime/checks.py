"""Tests each configured backend with recent jobs, and says what to fix."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import islice

from gpu_attribution.blueprint.collectors.runner import Collected, collect
from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Scheduler, traits_of
from gpu_attribution.blueprint.core.errors import ConfigError, StoreError
from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.features.alerts.commands import check_alerts
from gpu_attribution.blueprint.fleet.racks.status import check_racks
from gpu_attribution.blueprint.outputs.registry import build_outputs
from gpu_attribution.blueprint.runtime.clock_checks import check_clocks
from gpu_attribution.blueprint.schedulers.kueue.checks import check_kueue
from gpu_attribution.blueprint.schedulers.routing import cursor_name
from gpu_attribution.blueprint.schedulers.slurm.checks import check_slurm
from gpu_attribution.blueprint.schedulers.slurm.scheduler import Slurm
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.outbox import undelivered
from gpu_attribution.blueprint.store.sweeps import Sweeps
from gpu_attribution.engine import Workload
from gpu_attribution.engine.text.wording import duration, listed, plural

SAMPLE = 50

_LOOK_BACKS = (timedelta(hours=1), timedelta(days=1), timedelta(days=7))
_NODES_OF_A_JOB = 16
_STALE_SWEEP = 3 * 3600
_FIXES = {
    "Permission denied": "Run as a user who may read them, or give the service CAP_DAC_READ_SEARCH.",
    "refused": "If those files are safe for any job's owner to see, add their folder to files.roots.",
    "no Loki stream": "Ship pods' logs to Loki, and run `attribution sweep --watch`: a deleted pod's log is gone.",
    "pods/log": "Grant `get` on pods/log.",
    "is it mounted": "Mount the file systems that hold the logs on this host.",
    "no log at": "If the logs are kept elsewhere, add templates to files.job_logs.",
}


def run_checks(pipeline: Pipeline) -> Iterator[Check]:
    config = pipeline.config
    yield Check("rules", "ok", f"{plural(len(pipeline.ruleset.signatures), 'signature')}; times are in {config.zone()}")
    yield from _guarded("store", lambda: _store(pipeline))
    of_all: list[Attempt] = []
    for scheduler in pipeline.scheduler.swept:
        yield from _scheduler(pipeline, scheduler, of_all)
    for name, (collector, _) in pipeline.collectors.items():
        own = getattr(collector, "check", None)
        recent = [each for each in of_all if traits_of(collector).serves(each.workload.scheduler)]
        yield from _guarded(name, lambda: own(recent) if own else _tried(pipeline, name, recent))  # noqa: B023
        yield from _clocks(pipeline, name, recent)
    if not (config.files.node_logs or config.loki or config.collectors):
        fix = "Set files.node_logs or [loki]: without kernel logs, most hardware faults cannot be named."
        yield Check("node logs", "warning", "no source of kernel logs is configured", fix)
    yield from _guarded("racks", lambda: check_racks(config))
    yield from _guarded("engine", lambda: pipeline.remote.check() if pipeline.remote else ())
    yield from _guarded("outputs", lambda: _outputs(pipeline))
    yield from _guarded("alerts", lambda: check_alerts(pipeline) if config.alerts.webhooks else ())


def _clocks(pipeline: Pipeline, name: str, recent: Sequence[Attempt]) -> Iterator[Check]:
    # The collector's own check has just said what is wrong with its backend.
    with contextlib.suppress(BackendError):
        yield from check_clocks(pipeline, name, recent)


def _guarded(subject: str, checks: Callable[[], Iterable[Check]]) -> Iterator[Check]:
    try:
        yield from checks()
    except (BackendError, StoreError, ConfigError) as error:
        fix = "Check database_url, and that this user may write there." if subject == "store" else None
        yield Check(subject, "failed", str(error), fix)
    except Exception as error:  # a site's connector may raise anything
        yield Check(subject, "failed", f"{type(error).__name__}: {error}")


def _scheduler(pipeline: Pipeline, name: str, of_all: list[Attempt]) -> Iterator[Check]:
    scheduler, recent = pipeline.scheduler[name], list[Attempt]()
    own = list(check_slurm(scheduler)) if isinstance(scheduler, Slurm) else []
    own += _guarded(name, lambda: check_kueue(pipeline.scheduler.kueue.api)) if name == KUEUE else ()
    yield from own
    if not (own and own[0].status == "failed"):
        yield from _guarded("recent jobs", lambda: _find_recent(scheduler, recent))
    of_all += recent


def _store(pipeline: Pipeline) -> Iterator[Check]:
    database = Database(pipeline.config.database())
    database.probe_writing()
    yield Check("store", "ok", database.name)
    sweeps = Sweeps(database)
    waiting, parked = sweeps.backlog()
    for name in pipeline.scheduler.swept:
        if cursor := sweeps.cursor(cursor_name(pipeline.config, name)):
            behind = time.time() - cursor.swept_until
            fix = "See that its cron job or unit runs." if behind > _STALE_SWEEP else None
            summary = f"{name} is {duration(behind)} behind; {waiting:,} to try again"
            yield Check("sweep", "warning" if fix else "ok", summary, fix)
    if parked:
        yield Check("parked", "warning", f"{plural(parked, 'job')} failed every try", "`attribution parked` says why.")
    if pipeline.config.workers.enabled:
        from gpu_attribution.blueprint.store.queue import WorkQueue

        state = WorkQueue(database).state(pipeline.config.workers.stalled_after.total_seconds())
        summary = (
            f"{state.workers} alive; {state.asked + state.swept:,} jobs wait, the oldest for {duration(state.lag)}"
        )
        yield (
            Check("workers", "ok", summary)
            if state.workers
            else Check("workers", "failed", summary, "Start `attribution worker`.")
        )
    for name, count in undelivered(database).items():
        yield Check(
            f"output {name}", "warning", f"{count:,} diagnoses wait for it", "The next sweep offers them again."
        )


def _find_recent(scheduler: Scheduler, recent: list[Attempt]) -> Iterator[Check]:
    now, chosen = datetime.now(UTC), set[tuple[object, ...]]()

    def wanted(workload: Workload) -> bool:
        if workload.start and len(chosen) < SAMPLE:
            chosen.add((workload.cluster, workload.id, workload.start))
        return (workload.cluster, workload.id, workload.start) in chosen

    for look_back in _LOOK_BACKS:
        chosen.clear()
        recent[:] = islice(
            (each for each in scheduler.ended(now - look_back, now, wanted) if wanted(each.workload)), SAMPLE
        )
        if len(recent) == SAMPLE:
            break
    recent.sort(key=lambda attempt: attempt.workload.end or now, reverse=True)
    if not recent:
        yield Check(
            "recent jobs", "warning", "none ended in the last week, so no log was tried", "Run a job, then this."
        )


def _tried(pipeline: Pipeline, name: str, recent: Sequence[Attempt]) -> Iterator[Check]:
    """By collecting for recent jobs, as a diagnosis would."""
    if not recent:
        return

    def collected(attempt: Attempt) -> Collected:
        if name == "node_files":
            attempt = replace(
                attempt, workload=replace(attempt.workload, nodes=attempt.workload.nodes[:_NODES_OF_A_JOB])
            )
        return collect({name: pipeline.collectors[name]}, attempt, pipeline.config.zone())

    with ThreadPoolExecutor(len(recent)) as pool:
        results = list(pool.map(collected, recent))
    read = sum(bool(result.items) for result in results)
    what = {"job_files": "logs", "pod_logs": "pod logs", "node_files": "node logs"}.get(name, "evidence")
    summary = f"can read the {what} of {read} of {plural(len(recent), 'recent job')} ({read / len(recent):.0%})"
    problems = [next(filter(lambda entry: entry.error, each.coverage), None) for each in results if not each.items]
    kinds = Counter(
        next((key for key in _FIXES if key in entry.error), entry.error) for entry in problems if entry and entry.error
    )
    missing = sorted({node for result in results for entry in result.coverage for node in entry.missing_nodes})
    if read == len(recent) and not missing:
        yield Check(name, "ok", summary)
        return
    fixes = [_FIXES[kind] for kind, _ in kinds.most_common() if kind in _FIXES]
    for kind, count in kinds.most_common(3):
        example = next(entry for entry in problems if entry and kind in (entry.error or ""))
        summary += f"; {count} like {': '.join(filter(None, (example.source, example.error)))}"
    if missing:
        summary += f"; nothing for {listed(missing)}"
        fixes += ["See that files.node_logs fits where these nodes' logs are."] * (name == "node_files")
    # Job logs may be in Loki instead.
    useless = not read and not (name in ("job_files", "pod_logs") and pipeline.config.loki)
    yield Check(name, "failed" if useless else "warning", summary, " ".join(fixes) or None)


def _outputs(pipeline: Pipeline) -> Iterator[Check]:
    for name, output in build_outputs(pipeline.config).items():
        own = getattr(output, "check", None)
        yield from own() if own else [Check(f"output {name}", "ok", "loaded; nothing was sent to it")]
