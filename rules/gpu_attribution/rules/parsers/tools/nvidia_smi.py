"""Parses the output of `nvidia-smi -q`, `nvidia-smi nvlink --status` and `nvidia-smi topo -m`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, takewhile

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

_PCI_ADDRESS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}"
_QUERY_GPU = re.compile(rf"GPU ({_PCI_ADDRESS})\.\d")
_SLOWDOWN = r"(?:[HS]W Thermal|HW Power Brake|HW) Slowdown"
# Maps a section heading ("" for any) and a field's name to our key for it. Drivers differ in both.
_QUERY_KEYS = {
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
    ("Max Clocks", "SM"): "max_clock",
}
_QUERY_FIELDS = "|".join(sorted({"Driver Version", "Timestamp", *(name for _, name in _QUERY_KEYS)}))

_NVLINK_GPU = re.compile(r"GPU (\d{1,3}): (.*) \(UUID: ([\w-]+)\)")
_ACTIVE_LINK = re.compile(r"Link \d+: (\d{1,6}(?:\.\d+)?) GB/s")

# The kinds of PCIe path in `topo -m`, shortest first.
_PCIE_PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS", "SOC")
_MATRIX_CELL = re.compile(rf"X|NV\d{{1,2}}|C2C|{'|'.join(_PCIE_PATHS)}")
# The header's underline code, which may have lost its escape byte when it was pasted.
_UNDERLINE = re.compile(r"(?:\^\[|.)?\[[04]m")


@dataclass
class GpuState:
    """One GPU in `nvidia-smi -q`. Both dicts use the keys of `_QUERY_KEYS`."""

    address: str | None
    values: dict[str, str] = field(default_factory=dict)
    # The lines of the values that signal a problem, such as an active slowdown.
    alerts: dict[str, PrintoutLine] = field(default_factory=dict)


@dataclass(frozen=True)
class GpuQuery:
    """The output of `nvidia-smi -q`, whole or in part."""

    driver_version: str | None
    gpus: tuple[GpuState, ...]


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
        elif key := _QUERY_KEYS.get((heading, name)) or _QUERY_KEYS.get(("", name)):
            gpus[-1].values[key] = value
            if value in ("Active", "Yes") or (key == "recovery" and re.search("Reset|Reboot", value)):
                gpus[-1].alerts[key] = line
    found = tuple(gpu for gpu in gpus if gpu.values)
    return GpuQuery(driver, found) if found else None


GPU_QUERY_READER = PrintoutReader(
    name="nvidia_smi",
    triggers=("NVSMI", r"GPU 0000[0-9A-Fa-f:]{6,10}\.0 {0,8}[\r\n]", "Slowdown {1,40}: Active", "Occurred {1,40}: Yes"),
    opens=rf"(?P<unit>=+NVSMI LOG|GPU {_PCI_ADDRESS}\.0$)|{_SLOWDOWN} +: Active|Remapping Failure Occurred +: Yes",
    holds=r"$|[A-Za-z][\w ./()-]{0,60} : |[A-Z][\w ./-]{0,60}$",
    keeps=rf"(?:{_QUERY_FIELDS}) *:|[^:]+$",
    dated_by=r"^ ?Timestamp +:",
    read=_read_query,
    replaces=("gpu-power-brake", "gpu-too-hot", "dcgm-memory-failure"),
)


@dataclass
class GpuLinks:
    """One GPU in `nvidia-smi nvlink --status`."""

    index: int
    model: str
    uuid: str
    heading: PrintoutLine
    # The speed of each active link, in GB/s.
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
        gpu_and_link = len(gpus), line.text.partition(":")[0].strip()
        if gpu_and_link in seen:
            return None  # several nodes' lines are interleaved
        seen.add(gpu_and_link)
        if match := _NVLINK_GPU.match(line.text.strip()):
            gpus.append(GpuLinks(int(match[1]), match[2], match[3], line))
        elif gpus and (link := _ACTIVE_LINK.match(line.text.strip())):
            if float(link[1]) < min(gpus[-1].speeds, default=float("inf")):
                gpus[-1].slowest = line
            gpus[-1].speeds.append(float(link[1]))
        elif gpus and "inactive" in line.text.lower():
            gpus[-1].inactive.append(line)
    # `nvidia-smi -L` prints the same headings, without links.
    with_links = tuple(gpu for gpu in gpus if gpu.speeds or gpu.inactive)
    return NvlinkStatus(with_links) if with_links else None


NVLINK_STATUS_READER = PrintoutReader(
    name="nvlink_status",
    triggers=(r"\(UUID:",),
    opens=r"(?P<unit>GPU \d+): .* \(UUID: GPU-",
    holds=r"Link \d+: (?:[\d.]+ GB/s|<in[aA]ctive>)|NVML: .*links are in[aA]ctive",
    read=_read_nvlink_status,
)


@dataclass(frozen=True)
class TopoMatrix:
    """The output of `nvidia-smi topo -m`. GPUs are keyed by their index."""

    # The number of NVLinks between each pair of GPUs.
    links: Mapping[tuple[int, int], int]
    # Each GPU's PCIe path to its nearest NIC.
    nic_paths: Mapping[int, str]
    rows: Mapping[int, PrintoutLine]


def _read_topo_matrix(lines: Sequence[PrintoutLine]) -> TopoMatrix | None:
    header = _UNDERLINE.sub("", lines[0].text).split()
    columns = list(takewhile(lambda name: name not in ("CPU", "NUMA", "GPU"), header))
    cells: dict[int, dict[str, str]] = {}
    rows, nic_paths, links = {}, {}, {}
    for line in lines[1:]:
        name, *values = line.text.split()
        paths = list(takewhile(_MATRIX_CELL.fullmatch, values))
        if len(paths) == len(columns) and name in columns and paths[columns.index(name)] == "X":
            gpu = int(name.removeprefix("GPU"))
            cells[gpu], rows[gpu] = dict(zip(columns, paths, strict=True)), line
    for gpu, row in cells.items():
        to_nics = [path for name, path in row.items() if path in _PCIE_PATHS and not name.startswith(("GPU", "nvme"))]
        if to_nics:
            nic_paths[gpu] = min(to_nics, key=_PCIE_PATHS.index)
    for gpu, peer in combinations(sorted(cells), 2):
        cell = cells[gpu][f"GPU{peer}"]
        links[gpu, peer] = int(cell[2:]) if cell.startswith("NV") else 0
    return TopoMatrix(links, nic_paths, rows) if rows else None


TOPO_MATRIX_READER = PrintoutReader(
    name="gpu_topology",
    triggers=(r"GPU0[ \t]{1,8}(?:GPU1|NIC0|mlx5_|CPU Affinity)",),
    opens=r"(?:.{0,3}\[4m)?(?P<unit>GPU0)\s+(?:GPU1|NIC0|mlx5_|CPU Affinity)",
    holds=r"\w+\s+(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC)\s|Legend:|\S+ += (?:Self|Connection)|NIC Legend:|NIC\d+: ",
    keeps=r"GPU\d{1,3}\s",
    read=_read_topo_matrix,
)
