"""Finds the logs that another job wrote to while this one ran."""

import grp
import stat
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os.path import realpath
from pathlib import Path

from gpu_attribution.blueprint.collectors.local.attempt_part import path_has_job_id
from gpu_attribution.blueprint.collectors.local.reader import LARGE_LOG_END_SUFFIX
from gpu_attribution.blueprint.core import path_templates
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Scheduler
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem


def mark_shared_logs(
    items: Sequence[EvidenceItem], attempt: Attempt, scheduler: Scheduler, job_logs: Sequence[str], *, by_anyone: bool
) -> list[EvidenceItem]:
    """Sets `shared` on the job logs that another job also wrote to.

    A log need not show its second writer, so the scheduler is asked if a path lacks the job's id: about the same user's
    jobs, or with `by_anyone` about all jobs, if others can write to the file.
    """
    paths = {
        item.header.source: item.header.source.removesuffix(LARGE_LOG_END_SUFFIX)
        for item in items
        if item.header.collector == "job_files" and item.header.kind == "log"
    }
    candidates = {path for path in paths.values() if not path_has_job_id(attempt, path)}
    if by_anyone:
        candidates = {path for path in candidates if _others_can_write(path, attempt)}
    alongside = getattr(scheduler, "alongside", None)
    if not (candidates and alongside and attempt.workload.user):
        return list(items)
    try:
        others = alongside(replace(attempt.workload, user=None) if by_anyone else attempt.workload)
        shared = _find_shared(others, candidates, job_logs)
    except BackendError:
        shared = candidates
    return [
        item._replace(header=item.header.model_copy(update={"shared": True}))
        if paths.get(item.header.source) in shared
        else item
        for item in items
    ]


def _others_can_write(path: str, attempt: Attempt) -> bool:
    try:
        status = Path(path).stat()
        # Many sites give each user a group of the same name, and make files writable for it.
        by_group = status.st_mode & stat.S_IWGRP and grp.getgrgid(status.st_gid).gr_name != attempt.workload.user
    except (OSError, KeyError):
        return True
    return bool(by_group or status.st_mode & stat.S_IWOTH or status.st_uid != attempt.uid)


def _find_shared(others: Iterable[Attempt], paths: set[str], job_logs: Sequence[str]) -> set[str]:
    """Those of the paths that are also a log of one of the other attempts."""
    unclaimed = {realpath(path): path for path in paths}
    for other in others:
        values = path_templates.placeholder_values(other)
        for template in (*other.logs, *job_logs):
            for match in path_templates.expand(template, values, other.workload.nodes):
                unclaimed.pop(realpath(match.path), None)
        if not unclaimed:
            break
    return paths - set(unclaimed.values())
