"""What every part of a diagnosis may point at: a quoted line, and a GPU."""

from dataclasses import dataclass
from datetime import datetime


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
