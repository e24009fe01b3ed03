"""Reads one interval of `turbostat` by its header, since the columns vary with the CPU."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

_BUSY, _IDLE = 50, 10
# In percent of the interval: held in C1, and allowed deeper.
_HELD, _DEEP = 85, 5
_NEAR_BASE = (0.85, 1.1)
# Turbo is paid for by idle cores, so a few of them change nothing.
_FEWEST_IDLE = 0.1
_MOST_OF_THEM = 0.9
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
    def in_c1(self) -> bool:
        """What the hardware counted outranks what the kernel asked for."""
        asked = sum(value for name, value in self.values.items() if _SHALLOW_REQUEST.fullmatch(name))
        deep = [name for name in self.values if _DEEP_STATE.fullmatch(name)]
        deep = [name for name in deep if name.startswith("CPU")] or deep
        return self.values.get("CPU%c1", asked) >= _HELD and sum(self.values[name] for name in deep) < _DEEP


@dataclass(frozen=True, kw_only=True)
class Interval:
    # Whether it has both busy and idle cores. If not, it proves nothing.
    telling: bool
    turbo_lost: bool = False
    idle_cores: int = 0
    busy_mhz: float = 0
    base_mhz: float = 0
    lines: tuple[PrintoutLine, ...] = ()


def _read(lines: Sequence[PrintoutLine]) -> Interval | None:
    header = lines[0].text.replace("%Busy", "Busy%").split()
    cores: defaultdict[object, list[_Cpu]] = defaultdict(list)
    for line in lines[1:]:
        # A core's second thread has a shorter row, and a summary has no CPU.
        cells = zip(header, line.text.split(), strict=False)
        values = {name: float(cell) for name, cell in cells if _NUMBER.fullmatch(cell)}
        if values.keys() >= {"CPU", "Busy%", "Bzy_MHz", "TSC_MHz"}:
            place = (*(values.get(name) for name in ("Package", "Die", "Node")), values.get("Core", values["CPU"]))
            cores[place].append(_Cpu(values, line))
    busy = [cpu for core in cores.values() for cpu in core if cpu.busy >= _BUSY]
    # The idle thread of a busy core is always in C1.
    idle = [core[0] for core in cores.values() if all(cpu.busy <= _IDLE for cpu in core)]
    if not busy or len(idle) < _FEWEST_IDLE * len(cores):
        return Interval(telling=False) if len(lines) > 1 else None
    held = [cpu for cpu in idle if cpu.in_c1]
    clock, base = (median(cpu.values[name] for cpu in busy) for name in ("Bzy_MHz", "TSC_MHz"))
    return Interval(
        telling=True,
        turbo_lost=len(held) >= _MOST_OF_THEM * len(idle) and _NEAR_BASE[0] * base <= clock <= _NEAR_BASE[1] * base,
        idle_cores=len(held),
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
