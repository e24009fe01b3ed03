"""Decides whether a running job may be preempted, and what that would cost. In doubt, it may not."""

import re
from collections.abc import Sequence
from datetime import timedelta

from gpu_attribution.blueprint.core.periods import parse_duration
from gpu_attribution.blueprint.core.settings.fleet import RackSettings
from gpu_attribution.rules.parsers.topology.model import JobKind

_INTERACTIVE = re.compile(r"interactive|jupyter|notebook|vs-?code|code-server|rstudio|sys/dashboard|tunnel|sshd", re.I)


def classify_job(
    settings: RackSettings,
    *,
    has_terminal: bool,
    restartable: bool,
    name: str,
    queues: Sequence[str],
    checkpoint: str | None,
) -> tuple[JobKind, timedelta]:
    """Returns the job's kind and checkpoint interval. `checkpoint` is what the job declares: a duration, or true."""
    interval = settings.checkpoint_interval
    if has_terminal or any(map(_INTERACTIVE.search, (name, *queues))) or set(queues) & set(settings.interactive):
        return "interactive", interval
    if checkpoint is None:
        checkpoints = bool(set(queues) & set(settings.checkpointing))
    elif checkpoint.lower() in ("true", "yes"):
        checkpoints = True
    else:
        try:
            interval = parse_duration(checkpoint)
        except ValueError:
            return "other", interval
        checkpoints = bool(interval)
    return "checkpointing" if checkpoints and restartable else "other", interval


def preemption_cost(settings: RackSettings, gpus: int, ran: timedelta, interval: timedelta) -> float:
    """The GPU-hours of a restart plus the lost work: half an interval, or all of it before the first checkpoint."""
    lost_work = interval / 2 if ran >= interval else max(ran, timedelta())
    return round(gpus * ((lost_work + settings.restart_time) / timedelta(hours=1)), 2)
