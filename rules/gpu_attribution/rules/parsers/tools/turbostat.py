"""Parses one interval of `turbostat`. Columns are found by the header, since they vary with the CPU."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

_MIN_BUSY_PERCENT, _MAX_IDLE_PERCENT = 50, 10
# A core counts as held in C1 if it spends this much of the interval there, and so little in deeper states.
_MIN_C1_PERCENT, _MAX_DEEP_PERCENT = 85, 5
# A clock between these multiples of the base clock is neither in turbo nor throttled.
_MIN_CLOCK_RATIO, _MAX_CLOCK_RATIO = 0.85, 1.1
# Turbo uses the power that idle cores save, so the state of only a few idle cores makes no difference.
_MIN_SHARE_IDLE = 0.1
_MIN_SHARE_HELD = 0.9
_NUMBER = re.compile(r"\d{1,12}(?:\.\d+)?")
_SHALLOW_REQUEST = re.compile(r"(?:POLL|C1E?|C1_?ACPI)%")
_DEEP_STATE = re.compile(r"CPU%c[2-9]|C(?:[2-9]|10)\w*%")


class _Cpu(NamedTuple):
    values: dict[str, float]
    line: PrintoutLine

    @property
    def busy(self) -> float:
        return self.values["Busy%"]

    @property
    def is_held_in_c1(self) -> bool:
        """The states that the hardware counted (`CPU%c1`) are preferred to those that the kernel requested (`C1%`)."""
        requested = sum(value for name, value in self.values.items() if _SHALLOW_REQUEST.fullmatch(name))
        deep = [name for name in self.values if _DEEP_STATE.fullmatch(name)]
        deep = [name for name in deep if name.startswith("CPU")] or deep
        return (
            self.values.get("CPU%c1", requested) >= _MIN_C1_PERCENT
            and sum(self.values[name] for name in deep) < _MAX_DEEP_PERCENT
        )


@dataclass(frozen=True, kw_only=True)
class TurbostatInterval:
    # Without both kinds of core, an interval shows nothing about turbo.
    has_busy_and_idle_cores: bool
    turbo_lost: bool = False
    cores_held_in_c1: int = 0
    busy_mhz: float = 0
    base_mhz: float = 0
    lines: tuple[PrintoutLine, ...] = ()


def _read(lines: Sequence[PrintoutLine]) -> TurbostatInterval | None:
    header = lines[0].text.replace("%Busy", "Busy%").split()
    cores: defaultdict[object, list[_Cpu]] = defaultdict(list)
    for line in lines[1:]:
        # A core's second thread has a shorter row, and the summary row has no CPU number.
        cells = zip(header, line.text.split(), strict=False)
        values = {name: float(cell) for name, cell in cells if _NUMBER.fullmatch(cell)}
        if values.keys() >= {"CPU", "Busy%", "Bzy_MHz", "TSC_MHz"}:
            core_id = (*(values.get(name) for name in ("Package", "Die", "Node")), values.get("Core", values["CPU"]))
            cores[core_id].append(_Cpu(values, line))
    busy = [cpu for core in cores.values() for cpu in core if cpu.busy >= _MIN_BUSY_PERCENT]
    # The idle thread of a busy core is always in C1.
    idle = [core[0] for core in cores.values() if all(cpu.busy <= _MAX_IDLE_PERCENT for cpu in core)]
    if not busy or len(idle) < _MIN_SHARE_IDLE * len(cores):
        return TurbostatInterval(has_busy_and_idle_cores=False) if len(lines) > 1 else None
    held = [cpu for cpu in idle if cpu.is_held_in_c1]
    clock, base = (median(cpu.values[name] for cpu in busy) for name in ("Bzy_MHz", "TSC_MHz"))
    at_base_clock = _MIN_CLOCK_RATIO * base <= clock <= _MAX_CLOCK_RATIO * base
    return TurbostatInterval(
        has_busy_and_idle_cores=True,
        turbo_lost=at_base_clock and len(held) >= _MIN_SHARE_HELD * len(idle),
        cores_held_in_c1=len(held),
        busy_mhz=clock,
        base_mhz=base,
        lines=(lines[0], busy[0].line, (held or idle)[0].line),
    )


READER = PrintoutReader(
    name="turbostat",
    triggers=("Bzy_MHz",),
    opens=r"(?:[\w%]+\s+){0,16}(?P<unit>Bzy_MHz)(?:\s+[\w%+-]+)*$",
    holds=r"(?:[-\d.]+\s+){3}[-\d.]",
    read=_read,
)
