"""Picks the one job, and the one attempt, that a set of files is to be diagnosed for."""

from dataclasses import dataclass, replace
from datetime import UTC, tzinfo
from pathlib import PurePosixPath

from gpu_attribution.blueprint.evidence.description import Description
from gpu_attribution.blueprint.evidence.files.job_names import earlier_restarts, jobs_in_names, named_alike, same_job
from gpu_attribution.blueprint.evidence.files.survey import FileSurvey, apply_manifests, not_read
from gpu_attribution.blueprint.evidence.sacct import SacctRow, SacctRun, attempts_by_job
from gpu_attribution.blueprint.evidence.scope import build_scope, is_zoneless
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.diagnosis import Coverage
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import OFFSETS, fixed_zone, offset_at
from gpu_attribution.engine.text.wording import listed, natural_order

_MOST_LISTED = 20


@dataclass(frozen=True)
class Selection:
    scope: Scope
    # Logs of other jobs or attempts, each with whose it is.
    left_out: dict[str, str]


def select(found: FileSurvey, job: str | None, attempt: int | None, zone: tzinfo | None) -> Selection:
    folder, described = _pick_job_file(found.job_files, job)
    stated = bool(zone or described.timezone)
    zone = zone or described.zone()
    names = (*found.logs, *found.artifacts, *found.manifests, *{row.source for row in found.sacct})
    folders = {name: _job_folder(name, found.job_files) for name in names}
    elsewhere = {name: f"the job in {other}" for name, other in folders.items() if other not in (None, folder)}
    bundled = apply_manifests(found, elsewhere)
    logs = [name for name in found.logs if name not in elsewhere]
    rows = [row for row in found.sacct if row.source not in elsewhere]
    shown = None if stated else _zone_of_the_record(rows, job or described.id, described)
    zone = shown or zone
    recorded = attempts_by_job(rows, zone)

    # If job.toml's id is in no name, the numbers in the names are something else, such as pids.
    guess = described.id is None or any(described.id in name for name in logs)
    named = jobs_in_names(logs, {*recorded, job or described.id or ""}, guess=guess)
    job = _pick_job(job or described.id, described, recorded, set(named.values()), zone)
    of_others, warnings = _logs_of_other_jobs(job, described, recorded, named | (named_alike(logs, job) if job else {}))

    runs = recorded.get(job or "", [])
    if attempt and not runs and (described.start or described.end) and attempt != (described.attempt or 1):
        raise WrongCall(f"no attempt {attempt} here: job.toml describes one attempt, and no sacct output lists others")
    described = _narrowed_by(runs, described, zone)
    run = _pick_attempt(job, runs, attempt or described.attempt, described, zone)
    if run and described.start and run is not _matching(runs, described, zone):
        described = described.without_outcome()
    scope = build_scope(job, described, run, runs[runs.index(run) + 1 :] if run else [], attempt, zone)
    scope = replace(scope, timezone_stated=stated)
    if shown and scope.workload.start:
        start = scope.workload.start.timestamp()
        scope = replace(scope, offsets=((start, offset_at(shown, start)),))
    restarts = {
        name: f"an earlier restart ({each})" for name, each in earlier_restarts([*logs, *found.collected]).items()
    }
    return Selection(replace(scope, coverage=(*scope.coverage, *warnings, *bundled)), restarts | of_others | elsewhere)


def _zone_of_the_record(rows: list[SacctRow], job: str | None, described: Description) -> tzinfo | None:
    """Where job.toml's start has a zone and sacct's has none, the same second in both shows sacct's."""
    if not (described.start and described.start.tzinfo and rows):
        return None
    recorded = attempts_by_job(rows, UTC)
    runs = recorded.get(job or "") or [run for runs in recorded.values() for run in runs if len(recorded) == 1]
    gaps = [(run.start - described.start).total_seconds() for run in runs if run.start and is_zoneless(run.row)]
    offsets = {offset for offset in OFFSETS for gap in gaps if abs(gap - offset) <= 1}
    usual = offset_at(described.zone(), described.start.timestamp())
    return fixed_zone(min(offsets)) if len(offsets) == 1 and offsets.isdisjoint((usual, 0)) else None


def _narrowed_by(runs: list[SacctRun], described: Description, zone: tzinfo) -> Description:
    """Where job.toml gives only days, sacct's attempt within them is more exact."""
    exact, (first, last) = described.without_whole_days(), described.window(zone)
    within = [
        run
        for run in runs
        if run.start and not (first and (run.end or run.start) < first) and not (last and run.start > last)
    ]
    if exact == described or not within:
        return described
    return replace(exact, attempt=exact.attempt or (within[0].number if len(within) == 1 else None))


def _logs_of_other_jobs(
    job: str | None, described: Description, recorded: dict[str, list[SacctRun]], named: dict[str, str]
) -> tuple[dict[str, str], list[Coverage]]:
    """The logs to leave out, and a warning for each that is read although it is named for another job."""
    own = {job or "", *(alias for run in recorded.get(job or "", []) for alias in run.aliases)}
    others = {name: other for name, other in named.items() if not any(same_job(other, each) for each in own)}
    ids = set(others.values())
    if len(others) < len(named) or len(ids) > 1 or ids & recorded.keys():
        return {name: f"job {other}" for name, other in others.items()}, []
    if ids and job != described.id and job not in recorded:
        raise WrongCall(f"no job {job} here; the logs are of job {ids.pop()}")
    # These are the only job logs. An array task's may well be named for an id that no record here gives.
    return {}, [
        replace(not_read(name, error=f"read, but named for job {other} and not {job}"), status="partial")
        for name, other in others.items()
        if "_" not in f"{job}{other}"
    ]


def _job_folder(name: str, job_files: dict[str, Description]) -> str | None:
    """The innermost folder around a file that has a job.toml."""
    if len(job_files) < 2:
        return None
    return next((str(parent) for parent in PurePosixPath(name).parents if str(parent) in job_files), None)


def _pick_job_file(job_files: dict[str, Description], job: str | None) -> tuple[str | None, Description]:
    fitting = {
        folder: file
        for folder, file in job_files.items()
        if job is None or file.id == job or (file.id is None and len(job_files) == 1)
    }
    if "." in fitting:
        return ".", fitting["."]
    if len(fitting) > 1 or (not fitting and len(job_files) > 1):
        jobs = [f"{file.id or 'no id'} in {folder}" for folder, file in sorted(job_files.items())]
        problem = "several jobs here" if fitting else f"no job {job} here, but"
        raise WrongCall(f"{problem}: {listed(jobs, _MOST_LISTED)}; pick one with --job ID, or name its folder")
    return next(iter(fitting.items()), (None, Description()))


def _pick_job(
    job: str | None, described: Description, recorded: dict[str, list[SacctRun]], named: set[str], zone: tzinfo
) -> str | None:
    present = set(recorded) | {name for name in named if not any(same_job(name, other) for other in recorded)}
    if job is not None:
        if raw := next((name for name, runs in recorded.items() if any(job in run.aliases for run in runs)), None):
            return job if job in recorded else raw
        parts = {name for name in recorded if same_job(name, job)}
        if job in present or (
            len(parts) < 2 and (job == described.id or len(present) < 2 or any(same_job(n, job) for n in present))
        ):
            return parts.pop() if len(parts) == 1 else job
        raise WrongCall(f"no single job {job} here, but: {_listing(parts or present, recorded)}")
    started = {name for name, runs in recorded.items() if described.start and _matching(runs, described, zone)}
    with_logs = {name for name in present if any(same_job(name, other) for other in named)}
    for choice in (present, started, with_logs):
        if len(choice) == 1:
            return choice.pop()
    if present:
        raise WrongCall(f"several jobs here: {_listing(with_logs or present, recorded)}; pick one with --job ID")
    return None


def _listing(jobs: set[str], recorded: dict[str, list[SacctRun]]) -> str:
    ordered = sorted(jobs, key=natural_order)
    return listed([f"{job} ({recorded[job][-1].state})" if job in recorded else job for job in ordered], _MOST_LISTED)


def _pick_attempt(
    job: str | None, runs: list[SacctRun], number: int | None, described: Description, zone: tzinfo
) -> SacctRun | None:
    if not runs:
        return None
    listing = listed([run.describe() for run in runs], _MOST_LISTED)
    if number is not None:
        if not 1 <= number <= len(runs):
            raise WrongCall(f"job {job} has no attempt {number}, but: {listing}")
        return runs[number - 1]
    if described.start or described.end:
        return _matching(runs, described, zone) or (runs[0] if len(runs) == 1 and runs[0].start is None else None)
    in_state = [run for run in runs if described.state and run.state.split()[:1] == described.state.upper().split()[:1]]
    for choice in (runs, in_state):
        if len(choice) == 1:
            return choice[0]
    raise WrongCall(f"job {job} has several attempts: {listing}; pick one with --attempt N")


def _matching(runs: list[SacctRun], described: Description, zone: tzinfo) -> SacctRun | None:
    """The attempt that starts, or else ends, nearest to where job.toml says, within a minute."""
    start, end = described.window(zone)
    pairs = [(run.start, start) if start else (run.end, end) for run in runs]
    distances = [abs((one - other).total_seconds()) if one and other else float("inf") for one, other in pairs]
    return runs[distances.index(min(distances))] if distances and min(distances) <= 60 else None
