"""Diagnoses a job from the files that it left, or from an evidence set, which is read like a folder."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.evidence.files.observations import split_among_processes, to_observations
from gpu_attribution.blueprint.evidence.files.selection import select
from gpu_attribution.blueprint.evidence.files.survey import survey_files
from gpu_attribution.blueprint.evidence.files.walk import Paths
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.analysis import Analysis, ExtractionCache, analyse, correlate
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.inputs import Tuning
from gpu_attribution.engine.text.clock import parse_zone
from gpu_attribution.rules.loading.catalog import load_ruleset

if TYPE_CHECKING:  # it imports pydantic, which diagnosing files does not need
    from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet

StrPath = str | os.PathLike[str]
# Is given the number of bytes to read, and returns a function to call with the size of each read.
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
    """With several `processes` this one may fork, which is not safe in a program with busy threads."""
    names = [os.fspath(path) for path in paths]
    zone = parse_zone(timezone) if timezone else None
    with ExitStack() as resources:
        files = Paths(names, resources)
        survey = survey_files(files.walk(), ruleset.artifact_readers)
        if not (survey.logs or survey.artifacts or survey.sacct or survey.job_files or survey.not_read):
            raise InputError(f"{', '.join(names) or 'no path was given'}: there are no files to read")
        scope, selected = select(survey, job, attempt, zone)
        if scope.max_drain_nodes is None:
            scope = replace(scope, max_drain_nodes=max_drain_nodes)
        shares = split_among_processes(survey, selected, processes)
        own_bytes = files.bytes_on_disk - sum(file.size for share in shares for file in share)
        walks = [files.walk(watcher(own_bytes) if watcher else None), *map(files.hand_over, shares)]
        own, *others = (to_observations(walk, selected, survey) for walk in walks)
        return analyse(scope, own, ruleset, tuning=tuning, shares=others)


def analyse_evidence(evidence: "EvidenceSet", ruleset: Ruleset, cache: ExtractionCache | None = None) -> Analysis:
    """Takes the same steps as `analyse_files`, so that evidence means the same however it arrives.

    With the same `cache`, several calls for one job read each item only once.
    """
    survey = survey_files(evidence.walk(), ruleset.artifact_readers)
    if evidence.job != JobFile():
        survey.job_files["."] = evidence.job
    survey.not_read += evidence.coverage
    scope, selected = select(survey)
    observations = to_observations(evidence.walk(), selected, survey)
    if cache is None:
        return analyse(scope, observations, ruleset)
    contents = [item.content for item in evidence.items if item.header.source in selected]
    return correlate(scope, cache.extract(scope, observations, contents), ruleset)
