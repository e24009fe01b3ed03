"""Diagnoses a job from the files that it left."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.evidence.description import Description
from gpu_attribution.blueprint.evidence.files.observations import split_among_processes, to_observations
from gpu_attribution.blueprint.evidence.files.selection import Selection, select
from gpu_attribution.blueprint.evidence.files.survey import FileSurvey, not_read, survey_files
from gpu_attribution.blueprint.evidence.files.walk import FoundFile, Paths
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.analysis import Analysis, analyse
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.inputs import Tuning
from gpu_attribution.engine.text.clock import parse_zone
from gpu_attribution.rules.loading.catalog import load_ruleset

if TYPE_CHECKING:
    from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet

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
    max_drain_nodes: int | None = None,
    processes: int = 1,
) -> Analysis:
    """More `processes` are forked from this one, which is not safe in a program with busy threads."""
    names = [os.fspath(path) for path in paths]
    zone = parse_zone(timezone) if timezone else None
    with ExitStack() as resources:
        files = Paths(names, resources)
        found = survey_files(files, ruleset.artifact_readers)
        if not (found.logs or found.artifacts or found.sacct or found.job_files or found.not_read):
            raise InputError(f"{', '.join(names) or 'no path was given'}: there are no files to read")
        chosen = select(found, job, attempt, zone)
        if chosen.scope.max_drain_nodes is None:
            chosen = replace(chosen, scope=replace(chosen.scope, max_drain_nodes=max_drain_nodes))
        shares = split_among_processes(found, _to_read(found, chosen), processes)
        on_read = watcher(files.bytes_on_disk - sum(file.size for each in shares for file in each)) if watcher else None
        return _analyse(files.walk(on_read), found, chosen, ruleset, tuning, list(map(files.set_apart, shares)))


def analyse_evidence(dossier: "EvidenceSet", ruleset: Ruleset) -> Analysis:
    """The same way as files go, so that evidence means the same however it arrives."""
    found = survey_files(dossier, ruleset.artifact_readers)
    if (described := dossier.job.plain()) != Description():
        found.job_files["."] = described
    found.not_read += dossier.coverage
    return _analyse(dossier.walk(), found, select(found, None, None, None), ruleset)


def _analyse(
    entries: Iterable[FoundFile],
    found: FileSurvey,
    chosen: Selection,
    ruleset: Ruleset,
    tuning: Tuning | None = None,
    shares: Sequence[Iterable[FoundFile]] = (),
) -> Analysis:
    left_out = [not_read(name, skipped=f"belongs to {other}") for name, other in chosen.left_out.items()]
    scope = replace(chosen.scope, coverage=(*chosen.scope.coverage, *found.not_read, *left_out))
    names = _to_read(found, chosen)
    own, *others = (to_observations(each, names, found.headers) for each in (entries, *shares))
    return analyse(scope, own, ruleset, tuning=tuning, shares=others)


def _to_read(found: FileSurvey, chosen: Selection) -> set[str]:
    return {*found.logs, *found.collected, *found.artifacts}.difference(chosen.left_out)
