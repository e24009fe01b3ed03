"""Reads `nvidia-smi -q`, whole or in part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

_ADDRESS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}"
_QUERY_GPU = re.compile(rf"GPU ({_ADDRESS})\.\d")
_REASONS = r"(?:[HS]W Thermal|HW Power Brake|HW) Slowdown"
# By the heading above a value and its own name; with no heading, by its name alone. Drivers differ in both.
_NAMES = {
    ("", "Product Name"): "model",
    ("", "GPU UUID"): "uuid",
    ("", "Serial Number"): "serial",
    ("", "Virtualization Mode"): "virtualisation",
    ("", "Virtualization mode"): "virtualisation",
    ("", "HW Slowdown"): "slowdown",
    ("", "HW Thermal Slowdown"): "thermal",
    ("", "SW Thermal Slowdown"): "soft_thermal",
    ("", "HW Power Brake Slowdown"): "power_brake",
    ("", "Remapping Failure Occurred"): "remap_failed",
    ("", "Pending Page Blacklist"): "remap_pending",
    ("", "Reset Required"): "reset",
    ("", "GPU Recovery Action"): "recovery",
    ("MIG Mode", "Current"): "mig",
    ("Retired Pages", "Pending"): "remap_pending",
    ("Remapped Rows", "Pending"): "remap_pending",
    ("Remapped Rows", "Uncorrectable Error"): "rows_remapped",
    ("Clocks", "SM"): "clock",
    ("Max Clocks", "SM"): "top_clock",
}
_KEPT = "|".join(sorted({"Driver Version", "Timestamp", *(name for _, name in _NAMES)}))
# The lines with these values are kept, to be quoted.
_RAISED = ("Active", "Yes")


@dataclass
class GpuState:
    address: str | None
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, PrintoutLine] = field(default_factory=dict)

    def shows(self, name: str) -> bool:
        return name in self.lines


@dataclass(frozen=True)
class GpuQuery:
    driver_version: str | None
    gpus: tuple[GpuState, ...]
    line: PrintoutLine


def _read_query(lines: Sequence[PrintoutLine]) -> GpuQuery | None:
    driver, heading, gpus = None, "", [GpuState(None)]
    for line in lines:
        name, colon, value = (part.strip() for part in line.text.partition(":"))
        if match := _QUERY_GPU.match(line.text.strip()):
            gpus.append(GpuState(match[1].lower()[-10:]))
        elif not colon:
            heading = name
        elif name == "Driver Version":
            driver = value
        elif key := _NAMES.get((heading, name)) or _NAMES.get(("", name)):
            gpus[-1].values[key] = value
            if value in _RAISED or (key == "recovery" and re.search("Reset|Reboot", value)):
                gpus[-1].lines[key] = line
    found = tuple(gpu for gpu in gpus if gpu.values)
    return GpuQuery(driver, found, lines[0]) if found else None


GPU_QUERY_READER = PrintoutReader(
    name="nvidia_smi",
    triggers=("NVSMI", r"GPU 0000[0-9A-Fa-f:]{6,10}\.0 {0,8}[\r\n]", "Slowdown {1,40}: Active", "Occurred {1,40}: Yes"),
    opens=rf"(?P<unit>=+NVSMI LOG|GPU {_ADDRESS}\.0$)|{_REASONS} +: Active|Remapping Failure Occurred +: Yes",
    holds=r"$|[A-Za-z][\w ./()-]{0,60} : |[A-Z][\w ./-]{0,60}$",
    keeps=rf"(?:{_KEPT}) *:|[^:]+$",
    dated_by=r"^ ?Timestamp +:",
    read=_read_query,
    replaces=("gpu-power-brake", "gpu-too-hot", "dcgm-memory-failure"),
)
