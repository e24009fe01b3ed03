"""Diagnoses a job from the files that it left."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from gpu_attribution.blueprint.dossier import Dossier
from gpu_attribution.blueprint.files.collector import observations
from gpu_attribution.blueprint.files.selection import Selection, select
from gpu_attribution.blueprint.files.survey import Survey, not_read, survey
from gpu_attribution.blueprint.files.walk import Paths, Walkable
from gpu_attribution.blueprint.job_file import JobFile
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.analysis import Analysis, analyse
from gpu_attribution.engine.clock import parse_zone
from gpu_attribution.engine.extract.scanner import Tuning
from gpu_attribution.engine.ruleset import Ruleset
from gpu_attribution.rules.catalog import load_ruleset

StrPath = str | os.PathLike[str]
# Is told how many bytes there are to read, and returns what to tell of each read.
Watcher = Callable[[int], Callable[[int], None] | None]


def diagnose(
    *paths: StrPath,
    job: str | None = None,
    attempt: int | None = None,
    timezone: str | None = None,
    rules: StrPath | None = None,
) -> Diagnosis:
    """Diagnose one job from files, folders and archives. The keywords are the flags of `attribution diagnose`.

    Raises InputError if there is nothing to diagnose or no single job, and RuleError if a site's rule is broken.
    """
    ruleset = load_ruleset([] if rules is None else [rules])
    return analyse_files(paths, ruleset, job=job, attempt=attempt, timezone=timezone).diagnosis


def analyse_files(
    paths: Sequence[StrPath],
    ruleset: Ruleset,
    *,
    job: str | None = None,
    attempt: int | None = None,
    timezone: str | None = None,
    watcher: Watcher | None = None,
    tuning: Tuning | None = None,
) -> Analysis:
    names = [os.fspath(path) for path in paths]
    zone = parse_zone(timezone) if timezone else None
    with ExitStack() as resources:
        files = Paths(names, resources)
        found = survey(files)
        if not (found.logs or found.sacct or found.job_files or found.not_read):
            raise InputError(f"{', '.join(names) or 'no path was given'}: there are no files to read")
        on_read = watcher(files.bytes_on_disk) if watcher else None
        return _analyse(files, found, select(found, job, attempt, zone), ruleset, on_read, tuning)


def analyse_dossier(dossier: Dossier, ruleset: Ruleset) -> Analysis:
    """The same way as files go, so that evidence means the same however it arrives."""
    found = survey(dossier)
    if dossier.described != JobFile():
        found.job_files["."] = dossier.described
    found.not_read += dossier.coverage
    return _analyse(dossier, found, select(found, None, None, None), ruleset)


def _analyse(
    files: Walkable,
    found: Survey,
    chosen: Selection,
    ruleset: Ruleset,
    on_read: Callable[[int], None] | None = None,
    tuning: Tuning | None = None,
) -> Analysis:
    left_out = [not_read(name, skipped=f"belongs to {other}") for name, other in chosen.left_out.items()]
    scope = replace(chosen.scope, coverage=(*chosen.scope.coverage, *found.not_read, *left_out))
    names = {*found.logs, *found.collected}.difference(chosen.left_out)
    return analyse(scope, observations(files, names, found.headers, on_read), ruleset, tuning=tuning)
