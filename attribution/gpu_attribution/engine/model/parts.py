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
