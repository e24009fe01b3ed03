"""Reads `nvidia-smi -q`, whole or in part."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, takewhile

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

_GPU = re.compile(r"GPU (\d{1,3}): (.*) \(UUID: ([\w-]+)\)")
_LINK = re.compile(r"Link \d+: (\d{1,6}(?:\.\d+)?) GB/s")


@dataclass
class GpuLinks:
    index: int
    model: str
    uuid: str
    line: PrintoutLine
    speeds: list[float] = field(default_factory=list)
    slowest: PrintoutLine | None = None
    inactive: list[PrintoutLine] = field(default_factory=list)


@dataclass(frozen=True)
class NvlinkStatus:
    gpus: tuple[GpuLinks, ...]


def _read_nvlink_status(lines: Sequence[PrintoutLine]) -> NvlinkStatus | None:
    gpus: list[GpuLinks] = []
    seen: set[tuple[int, str]] = set()
    for line in lines:
        if (place := (len(gpus), line.text.partition(":")[0].strip())) in seen:
            return None  # several nodes' lines are mixed
        seen.add(place)
        if match := _GPU.match(line.text.strip()):
            gpus.append(GpuLinks(int(match[1]), match[2], match[3], line))
        elif gpus and (link := _LINK.match(line.text.strip())):
            if float(link[1]) < min(gpus[-1].speeds, default=float("inf")):
                gpus[-1].slowest = line
            gpus[-1].speeds.append(float(link[1]))
        elif gpus and "inactive" in line.text.lower():
            gpus[-1].inactive.append(line)
    # `nvidia-smi -L` prints the same headings.
    listed = tuple(gpu for gpu in gpus if gpu.speeds or gpu.inactive)
    return NvlinkStatus(listed) if listed else None


NVLINK_STATUS_READER = PrintoutReader(
    name="nvlink_status",
    triggers=(r"\(UUID:",),
    opens=r"(?P<unit>GPU \d+): .* \(UUID: GPU-",
    holds=r"Link \d+: (?:[\d.]+ GB/s|<in[aA]ctive>)|NVML: .*links are in[aA]ctive",
    read=_read_nvlink_status,
)

# Nearest first. Up to PXB, traffic stays off the CPU.
PCIE_PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS", "SOC")
_CELL = re.compile(rf"X|NV\d{{1,2}}|C2C|{'|'.join(PCIE_PATHS)}")
# A colour code that lost its escape byte when it was pasted.
_UNDERLINE = re.compile(r"(?:\^\[|.)?\[[04]m")


@dataclass(frozen=True)
class TopoMatrix:
    # NVLinks between each pair of GPUs.
    links: Mapping[tuple[int, int], int]
    # Each GPU's path to its nearest NIC.
    nics: Mapping[int, str]
    rows: Mapping[int, PrintoutLine]


def _read(lines: Sequence[PrintoutLine]) -> TopoMatrix | None:
    header = _UNDERLINE.sub("", lines[0].text).split()
    columns = list(takewhile(lambda name: name not in ("CPU", "NUMA", "GPU"), header))
    cells: dict[int, dict[str, str]] = {}
    rows: dict[int, PrintoutLine] = {}
    for line in lines[1:]:
        name, *values = line.text.split()
        paths = list(takewhile(_CELL.fullmatch, values))
        if len(paths) == len(columns) and name in columns and paths[columns.index(name)] == "X":
            cells[int(name[3:])], rows[int(name[3:])] = dict(zip(columns, paths, strict=True)), line
    links = {
        (one, other): int(cell[2:]) if (cell := cells[one][f"GPU{other}"]).startswith("NV") else 0
        for one, other in combinations(sorted(cells), 2)
    }
    nics = {
        gpu: min(near, key=PCIE_PATHS.index)
        for gpu, row in cells.items()
        if (near := [path for name, path in row.items() if path in PCIE_PATHS and not name.startswith(("GPU", "nvme"))])
    }
    return TopoMatrix(links, nics, rows) if rows else None


TOPO_MATRIX_READER = PrintoutReader(
    name="gpu_topology",
    triggers=(r"GPU0[ \t]{1,8}(?:GPU1|NIC0|mlx5_|CPU Affinity)",),
    opens=r"(?:.{0,3}\[4m)?(?P<unit>GPU0)\s+(?:GPU1|NIC0|mlx5_|CPU Affinity)",
    holds=r"\w+\s+(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC)\s|Legend:|\S+ += (?:Self|Connection)|NIC Legend:|NIC\d+: ",
    keeps=r"GPU\d{1,3}\s",
    read=_read,
)
