"""Whether a running job may be preempted, and at what cost. In doubt, it may not."""

import re
from collections.abc import Sequence
from datetime import timedelta

from gpu_attribution.blueprint.core.durations import parse_duration
from gpu_attribution.blueprint.core.settings.fleet import RackSettings
from gpu_attribution.rules.parsers.topology.model import JobKind

_INTERACTIVE = re.compile(r"interactive|jupyter|notebook|vs-?code|code-server|rstudio|sys/dashboard|tunnel|sshd", re.I)


def classify(
    settings: RackSettings, *, attended: bool, restartable: bool, name: str, queues: Sequence[str], stated: str | None
) -> tuple[JobKind, timedelta]:
    """`stated` is the job's own word on how often it checkpoints: a length of time, or true."""
    interval = settings.checkpoint_interval
    if attended or any(map(_INTERACTIVE.search, (name, *queues))) or set(queues) & set(settings.interactive):
        return "interactive", interval
    if stated is None:
        checkpoints = bool(set(queues) & set(settings.checkpointing))
    elif not (checkpoints := stated.lower() in ("true", "yes")):
        try:
            interval = parse_duration(stated)
        except ValueError:
            return "other", interval
        checkpoints = bool(interval)
    return "checkpointing" if checkpoints and restartable else "other", interval


def cost(settings: RackSettings, gpus: int, ran: timedelta, interval: timedelta) -> float:
    """GPU-hours: a restart, and half an interval of work on average; or all of it, before the first checkpoint."""
    redone = interval / 2 if ran >= interval else max(ran, timedelta())
    return round(gpus * ((redone + settings.restart_time) / timedelta(hours=1)), 2)
