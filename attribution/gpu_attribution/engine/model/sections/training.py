"""How much of an attempt was useful work."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from gpu_attribution.engine.model.parts import Evidence

# restart: a launcher, or the process itself, began again. replica: the others went on without one.
RecoveryKind = Literal["restart", "replica"]


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """A fault after which the same attempt trained on."""

    kind: RecoveryKind
    time: datetime | None
    evidence: Evidence


@dataclass(frozen=True, kw_only=True)
class Training:
    """Progress, checkpoints and the faults that the job recovered from. What the logs do not date is None."""

    checkpoints: int = 0
    last_checkpoint_time: datetime | None = None
    checkpoint_interval_seconds: float | None = None
    # How long one save holds up training.
    checkpoint_stall_seconds: float | None = None
    # From the attempt's start until training began.
    startup_seconds: float | None = None
    # To its end: from when the next step was due, and from the last checkpoint.
    idle_seconds: float | None = None
    unsaved_seconds: float | None = None
    recovered: int = 0
    # The latest of them, and what all of them cost.
    recoveries: tuple[Recovery, ...] = ()
    recovery_seconds: float | None = None
    # The share of the attempt's time that went into steps which were kept.
    goodput: float | None = None


def is_interrupted(sub_domain: str, terminal_state: str) -> bool:
    """Whether nobody meant the attempt to end. A time limit that ends a stalled job leaves the cause to the fault."""
    return terminal_state == "fail" if sub_domain == "scheduler" else sub_domain != "none"


def is_cut_short(sub_domain: str, terminal_state: str) -> bool:
    """Whether the work since its last checkpoint has to be done again."""
    return is_interrupted(sub_domain, terminal_state) or terminal_state in ("timeout", "preempted")
