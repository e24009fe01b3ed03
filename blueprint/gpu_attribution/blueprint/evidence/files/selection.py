"""Picks the one job, and the one attempt, that a set of files is diagnosed for."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, tzinfo
from math import inf
from pathlib import PurePosixPath

from gpu_attribution.blueprint.evidence.files.survey import FileSurvey, apply_manifests, not_read, without_compression
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.sacct import SacctRow, SacctRun, attempts_by_job
from gpu_attribution.blueprint.evidence.scope import build_scope
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.diagnosis import Coverage
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.clock import OFFSETS, fixed_zone, offset_at
from gpu_attribution.engine.text.wording import listed, natural_order

_MAX_LISTED = 20
# How far the time in job.toml may be from sacct's for the same attempt.
_MAX_MISMATCH_SECONDS = 60
_ID = r"(?P<id>[1-9]\d*(?:_\d+)?)"
# The default names of Slurm, submitit and PBS.
_DEFAULT_NAME = re.compile(
    rf"slurm[-_]{_ID}\b.*|(?P<submitit>\d+(?:_\d+)?)_\d+_log\.(?:out|err)|.*\.[oe](?P<pbs>\d{{3,}})"
)
_NUMBERED_NAME = re.compile(r"(?P<stem>.*?[-_.]|)(?P<id>\d+(?:_\d+)?)\.(?:out|err)")
_COUNTS_SOMETHING_ELSE = re.compile(
    r"(?:\b|_)(?:rank|node|worker|task|gpu|host|pid|step|part|shard)s?(?:\b|_)", re.IGNORECASE
)
_NUMBER = re.compile(r"(?<![\dA-Za-z])\d+(?:_\d+)?(?![\dA-Za-z])")
_RESTART_FOLDER = re.compile(r"(?P<run>(?:.*/)?)(?P<folder>attempt_(?P<number>\d{1,6}))/")
# A shorter number in a name more likely counts something else.
_MIN_ID_DIGITS = 4
# Nor is a number an id if it is padded with zeros, or begins with a date.
_PLAUSIBLE_ID = re.compile(rf"(?!0|20\d\d[01]\d[0-3]\d)\d{{{_MIN_ID_DIGITS}}}")
_MAX_NAME_PATTERNS = 64

RunsByJob = dict[str, list[SacctRun]]


def select(
    survey: FileSurvey, job: str | None = None, attempt: int | None = None, zone: tzinfo | None = None
) -> tuple[Scope, set[str]]:
    """The scope, whose coverage names every file that is left out, and the names of the files to read.

    The last three arguments are the user's flags. Raises WrongCall unless there is a single job and attempt.
    """
    folder, job_file = _pick_job_file(survey.job_files, job)
    job = job or job_file.id
    in_other_folders = _find_files_in_other_folders(survey, folder)
    bundle_coverage = apply_manifests(survey, in_other_folders)
    logs = [name for name in survey.logs if name not in in_other_folders]
    rows = [row for row in survey.sacct if row.source not in in_other_folders]

    zone_is_stated = bool(zone or job_file.timezone)
    sacct_zone = None if zone_is_stated else _infer_sacct_zone(rows, job, job_file)
    zone = sacct_zone or zone or job_file.zone()
    recorded = attempts_by_job(rows, zone)

    # If job.toml's id is in no name, the numbers in the names are something else, such as pids.
    guess = job_file.id is None or any(job_file.id in name for name in logs)
    ids_in_names = _find_job_ids(logs, {*recorded, job or ""}, guess=guess)
    job = _pick_job(job, job_file, recorded, set(ids_in_names.values()), zone)
    if job:
        ids_in_names |= _find_ids_in_similar_names(logs, job)
    of_other_jobs, warnings = _find_logs_of_other_jobs(job, job_file, recorded, ids_in_names)
    restarts = _find_earlier_restarts([*logs, *survey.collected])
    left_out = {name: f"an earlier restart ({restart})" for name, restart in restarts.items()}
    left_out |= of_other_jobs | in_other_folders

    scope = _scope_attempt(job, attempt, job_file, recorded.get(job or "", []), zone)
    if sacct_zone and scope.workload.start:
        start = scope.workload.start.timestamp()
        scope = replace(scope, offsets=((start, offset_at(sacct_zone, start)),))
    skipped = [not_read(name, skipped=f"belongs to {owner}") for name, owner in left_out.items()]
    coverage = (*scope.coverage, *warnings, *bundle_coverage, *survey.not_read, *skipped)
    names = {*survey.logs, *survey.collected, *survey.artifacts}.difference(left_out)
    return replace(scope, timezone_stated=zone_is_stated, coverage=coverage), names


def _pick_job_file(job_files: dict[str, JobFile], job: str | None) -> tuple[str | None, JobFile]:
    """The job.toml to use, and its folder."""
    matching = {
        folder: file
        for folder, file in job_files.items()
        if job is None or file.id == job or (file.id is None and len(job_files) == 1)
    }
    if "." in matching:
        return ".", matching["."]
    if len(matching) > 1 or (not matching and len(job_files) > 1):
        jobs = [f"{file.id or 'no id'} in {folder}" for folder, file in sorted(job_files.items())]
        problem = "several jobs here" if matching else f"no job {job} here, but"
        raise WrongCall(f"{problem}: {listed(jobs, _MAX_LISTED)}; pick one with --job ID, or name its folder")
    return next(iter(matching.items()), (None, JobFile()))


def _find_files_in_other_folders(survey: FileSurvey, folder: str | None) -> dict[str, str]:
    """The files whose nearest job.toml is another job's, each with a description of that job."""
    if len(survey.job_files) < 2:
        return {}
    owners = {}
    for name in (*survey.logs, *survey.artifacts, *survey.manifests, *{row.source for row in survey.sacct}):
        parents = map(str, PurePosixPath(name).parents)
        nearest = next((parent for parent in parents if parent in survey.job_files), None)
        if nearest not in (None, folder):
            owners[name] = f"the job in {nearest}"
    return owners


def _infer_sacct_zone(rows: list[SacctRow], job: str | None, job_file: JobFile) -> tzinfo | None:
    """If job.toml's start has a zone and sacct's has none, the difference between the two gives sacct's zone."""
    if not (job_file.start and job_file.start.tzinfo and rows):
        return None
    recorded = attempts_by_job(rows, UTC)
    runs = next(iter(recorded.values())) if len(recorded) == 1 else recorded.get(job or "", [])
    gaps = [(run.start - job_file.start).total_seconds() for run in runs if run.start and run.row.is_zoneless]
    offsets = {offset for offset in OFFSETS for gap in gaps if abs(gap - offset) <= 1}
    job_file_offset = offset_at(job_file.zone(), job_file.start.timestamp())
    if len(offsets) == 1 and offsets.isdisjoint((job_file_offset, 0)):
        return fixed_zone(offsets.pop())
    return None


def _pick_job(job: str | None, job_file: JobFile, recorded: RunsByJob, named: set[str], zone: tzinfo) -> str | None:
    """`job` is the id that was asked for, and `named` are the ids in the names of files."""
    present = set(recorded) | {name for name in named if not any(_is_same_job(name, other) for other in recorded)}
    if job is not None:
        return _resolve_job_id(job, job_file, recorded, present)
    same_start = {name for name, runs in recorded.items() if job_file.start and _find_run(runs, job_file, zone)}
    with_logs = {name for name in present if any(_is_same_job(name, other) for other in named)}
    for choices in (present, same_start, with_logs):
        if len(choices) == 1:
            return choices.pop()
    if present:
        raise WrongCall(f"several jobs here: {_list_jobs(with_logs or present, recorded)}; pick one with --job ID")
    return None


def _resolve_job_id(job: str, job_file: JobFile, recorded: RunsByJob, present: set[str]) -> str:
    """The id under which sacct lists the job. It may have been asked for by its raw id, or by its array's."""
    for name, runs in recorded.items():
        if any(job in run.aliases for run in runs):
            return job if job in recorded else name
    parts = {name for name in recorded if _is_same_job(name, job)}
    is_plausible = job == job_file.id or len(present) < 2 or any(_is_same_job(name, job) for name in present)
    if job in present or (len(parts) < 2 and is_plausible):
        return parts.pop() if len(parts) == 1 else job
    raise WrongCall(f"no single job {job} here, but: {_list_jobs(parts or present, recorded)}")


def _list_jobs(jobs: set[str], recorded: RunsByJob) -> str:
    ordered = sorted(jobs, key=natural_order)
    return listed([f"{job} ({recorded[job][-1].state})" if job in recorded else job for job in ordered], _MAX_LISTED)


def _find_logs_of_other_jobs(
    job: str | None, job_file: JobFile, recorded: RunsByJob, ids_in_names: dict[str, str]
) -> tuple[dict[str, str], list[Coverage]]:
    """The logs to leave out, and a warning for each that is read although it is named for another job."""
    own_ids = {job or ""}.union(*(run.aliases for run in recorded.get(job or "", [])))
    others = {
        name: other for name, other in ids_in_names.items() if not any(_is_same_job(other, own) for own in own_ids)
    }
    other_ids = set(others.values())
    if len(others) < len(ids_in_names) or len(other_ids) > 1 or other_ids & recorded.keys():
        return {name: f"job {other}" for name, other in others.items()}, []
    if other_ids and job != job_file.id and job not in recorded:
        raise WrongCall(f"no job {job} here; the logs are of job {other_ids.pop()}")
    # These are the only job logs, so they are read. It is normal for an array task's log to carry another id.
    return {}, [
        replace(not_read(name, error=f"read, but named for job {other} and not {job}"), status="partial")
        for name, other in others.items()
        if "_" not in f"{job}{other}"
    ]


def _scope_attempt(
    job: str | None, attempt: int | None, job_file: JobFile, runs: list[SacctRun], zone: tzinfo
) -> Scope:
    if attempt and not runs and (job_file.start or job_file.end) and attempt != (job_file.attempt or 1):
        raise WrongCall(f"no attempt {attempt} here: job.toml describes one attempt, and no sacct output lists others")
    job_file = _narrow_whole_days(job_file, runs, zone)
    run = _pick_run(job, runs, attempt or job_file.attempt, job_file, zone)
    if run and job_file.start and run is not _find_run(runs, job_file, zone):
        job_file = job_file.without_outcome()
    next_start = runs[run.number].start if run and run.number < len(runs) else None  # numbers count from 1
    scope = build_scope(job, job_file, run, attempt, zone)
    return replace(scope, next_attempt_start=next_start.timestamp()) if next_start else scope


def _narrow_whole_days(job_file: JobFile, runs: list[SacctRun], zone: tzinfo) -> JobFile:
    """Where job.toml gives only days, sacct's attempt within them is more exact."""
    first, last = job_file.window(zone)

    def is_within(run: SacctRun) -> bool:
        if not run.start or (first and (run.end or run.start) < first):
            return False
        return not (last and run.start > last)

    exact = job_file.without_whole_days()
    within = list(filter(is_within, runs))
    if exact == job_file or not within:
        return job_file
    if len(within) == 1 and not exact.attempt:
        return replace(exact, attempt=within[0].number)
    return exact


def _pick_run(
    job: str | None, runs: list[SacctRun], number: int | None, job_file: JobFile, zone: tzinfo
) -> SacctRun | None:
    if not runs:
        return None
    listing = listed([run.describe() for run in runs], _MAX_LISTED)
    if number is not None:
        if not 1 <= number <= len(runs):
            raise WrongCall(f"job {job} has no attempt {number}, but: {listing}")
        return runs[number - 1]
    if job_file.start or job_file.end:
        undated_run = runs[0] if len(runs) == 1 and runs[0].start is None else None
        return _find_run(runs, job_file, zone) or undated_run
    in_state = [run for run in runs if job_file.state and run.state.split()[:1] == job_file.state.upper().split()[:1]]
    for choices in (runs, in_state):
        if len(choices) == 1:
            return choices[0]
    raise WrongCall(f"job {job} has several attempts: {listing}; pick one with --attempt N")


def _find_run(runs: list[SacctRun], job_file: JobFile, zone: tzinfo) -> SacctRun | None:
    """The attempt whose start, or else whose end, is the one that job.toml gives."""
    start, end = job_file.window(zone)

    def mismatch(run: SacctRun) -> float:
        recorded, stated = (run.start, start) if start else (run.end, end)
        return abs((recorded - stated).total_seconds()) if recorded and stated else inf

    nearest = min(runs, key=mismatch, default=None)
    return nearest if nearest and mismatch(nearest) <= _MAX_MISMATCH_SECONDS else None


def _find_job_ids(names: Sequence[str], known: Collection[str], *, guess: bool) -> dict[str, str]:
    """The job id in each name that has one: a scheduler's default name, one of the `known` ids, or else a `guess`."""
    jobs: dict[str, str] = {}
    guesses_by_stem: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        parts = without_compression(name).split("/")
        numbers = (number for part in reversed(parts) for number in _NUMBER.findall(part))
        if match := _DEFAULT_NAME.fullmatch(parts[-1]):
            jobs[name] = match["id"] or match["submitit"] or match["pbs"]
        elif job := next((number for number in numbers if number in known and len(number) >= _MIN_ID_DIGITS), None):
            jobs[name] = job
        elif guess:
            match = _NUMBERED_NAME.fullmatch(parts[-1])
            if match and not _COUNTS_SOMETHING_ELSE.search(match["stem"]):
                guesses_by_stem[match["stem"]][name] = match["id"]
    for guesses in guesses_by_stem.values():
        if all(map(_PLAUSIBLE_ID.match, guesses.values())):
            jobs |= guesses
    return jobs


def _find_ids_in_similar_names(names: Sequence[str], job: str) -> dict[str, str]:
    """For each name that differs from one of the job's own only in the id, the id that it has."""
    own_id = re.compile(rf"(?<![\dA-Za-z]){re.escape(job)}(?![\dA-Za-z])")
    patterns = {r"(\d+(?:_\d+)?)".join(map(re.escape, own_id.split(name, 1))) for name in names if own_id.search(name)}
    if len(job) < _MIN_ID_DIGITS or not patterns:
        return {}
    similar = re.compile("|".join(sorted(patterns)[:_MAX_NAME_PATTERNS]))
    return {match.string: match[match.lastindex or 0] for match in map(similar.fullmatch, names) if match}


def _find_earlier_restarts(names: Sequence[str]) -> dict[str, str]:
    """The files in any but the last of the attempt_N folders of `torchrun --log-dir`, each with its folder."""
    matches = list(filter(None, map(_RESTART_FOLDER.match, names)))
    last = dict(sorted((match["run"], int(match["number"])) for match in matches))
    return {match.string: match["folder"] for match in matches if int(match["number"]) < last[match["run"]]}


def _is_same_job(one: str, other: str) -> bool:
    """The id of an array or of a heterogeneous job also matches each of its parts."""
    return one == other or other == re.split(r"[_+]", one)[0] or one == re.split(r"[_+]", other)[0]
