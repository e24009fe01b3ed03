"""What every part of a diagnosis may point at: a quoted line, and a GPU."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Evidence:
    source: str
    line: int | None
    time: datetime | None
    text: str


@dataclass(frozen=True, kw_only=True)
class Gpu:
    pci_address: str | None = None
    uuid: str | None = None
    serial: str | None = None


# A GPU's hardware error; Xid 13 or 31; an NVLink's own error; what is harmless or an echo; a power brake;
# a network port's own error; and a peer that stopped acknowledging RDMA traffic.
DeviceEventKind = Literal["gpu", "program", "nvlink", "notice", "power", "port", "rdma"]


@dataclass(frozen=True, kw_only=True)
class DeviceEvent:
    """One kind of error on one GPU, link or port. It holds no name of a user, job or process."""

    kind: DeviceEventKind = "notice"
    name: str = ""
    summary: str = ""
    time: datetime | None = None
    count: int = 1
    node: str | None = None
    gpu: Gpu | None = None
    link: int | None = None
    # For Xid 13, the GPC and TPC, if it kept to one.
    unit: str | None = None
    # The codes and status words of the line.
    detail: str | None = None
    port: str | None = None
    # The node or the address that the reporter lost, and the GID of its port.
    peer: str | None = None
    peer_gid: str | None = None
    # How many of the job's GPUs, or else nodes, reported the same.
    spread: int = 1
    # Whether it belongs to this job's failure, and not to a neighbour or to something that the job outlived.
    own: bool = False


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
