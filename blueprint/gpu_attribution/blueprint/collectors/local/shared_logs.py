"""Finds the logs that another job wrote to while this one ran."""

import grp
import stat
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os.path import realpath
from pathlib import Path

from gpu_attribution.blueprint.collectors.local.attempt_part import names_the_job
from gpu_attribution.blueprint.collectors.local.reader import LARGE_LOG_END_SUFFIX
from gpu_attribution.blueprint.core import path_templates
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Scheduler
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem


def mark_shared_logs(
    pieces: Sequence[EvidenceItem], attempt: Attempt, scheduler: Scheduler, job_logs: Sequence[str], *, by_anyone: bool
) -> list[EvidenceItem]:
    """Nothing in a log need show a second writer, so the scheduler is asked where a path lacks the job's id.

    It is asked about the jobs of the same user; with `by_anyone`, about all jobs, if others can write to the file.
    """
    paths = {
        piece.header.source: piece.header.source.removesuffix(LARGE_LOG_END_SUFFIX)
        for piece in pieces
        if piece.header.collector == "job_files" and piece.header.kind == "log"
    }
    unsure = {path for path in paths.values() if not names_the_job(attempt, path)}
    if by_anyone:
        unsure = {path for path in unsure if _others_can_write(path, attempt)}
    alongside = getattr(scheduler, "alongside", None)
    if not (unsure and alongside and attempt.workload.user):
        return list(pieces)
    try:
        shared = _written_by(
            alongside(replace(attempt.workload, user=None) if by_anyone else attempt.workload), unsure, job_logs
        )
    except BackendError:
        shared = unsure
    return [
        piece._replace(header=piece.header.model_copy(update={"shared": True}))
        if paths.get(piece.header.source) in shared
        else piece
        for piece in pieces
    ]


def _others_can_write(path: str, attempt: Attempt) -> bool:
    try:
        status = Path(path).stat()
        # Many sites give each user a group of the same name, and make files writable for it.
        by_group = status.st_mode & stat.S_IWGRP and grp.getgrgid(status.st_gid).gr_name != attempt.workload.user
    except (OSError, KeyError):
        return True
    return bool(by_group or status.st_mode & stat.S_IWOTH or status.st_uid != attempt.uid)


def _written_by(others: Iterable[Attempt], paths: set[str], job_logs: Sequence[str]) -> set[str]:
    unclaimed = {realpath(path): path for path in paths}
    for other in others:
        values = path_templates.placeholder_values(other)
        for template in (*other.logs, *job_logs):
            for match in path_templates.expand(template, values, other.workload.nodes):
                unclaimed.pop(realpath(match.path), None)
        if not unclaimed:
            break
    return paths - set(unclaimed.values())
