"""Reads `nvidia-smi nvlink --status`, and finds the GPUs that have fewer or slower links than they should."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader
from gpu_attribution.rules.findings.hardware.flaws import name_gpus

_GPU = re.compile(r"GPU (\d{1,3}): (.*) \(UUID: ([\w-]+)\)")
_LINK = re.compile(r"Link \d+: (\d{1,6}(?:\.\d+)?) GB/s")
# Modules that are built into a mesh. A PCIe card has links only where a bridge is fitted.
_MESHED = re.compile(r"(?!.*(?:PCIe|PCIE|NVL|GH200)).*(?:SXM|HBM|\bH[128]00\b|\bH20\b|\bG?B[123]00\b)")
# Those of them that use every link they have. The export models leave some off.
_USES_ALL = re.compile(r"\b(?:A100|H[12]00|G?B[23]00)\b")
# A virtual machine with fewer GPUs than a board has may be cut off from the mesh.
_WHOLE_BOARD = 4
_SLOWER = 0.9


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


def weak_links(status: NvlinkStatus, partitioned: Collection[str]) -> Iterator[tuple[str, list[PrintoutLine]]]:
    """`partitioned` are the UUIDs of GPUs in MIG mode, which turns NVLink off."""
    found: dict[str, list[tuple[GpuLinks, PrintoutLine | None]]] = {}
    for gpu in (gpu for gpu in status.gpus if gpu.uuid not in partitioned):
        siblings = [each for each in status.gpus if each.model == gpu.model]
        fastest = max((speed for each in siblings for speed in each.speeds), default=0)
        if lack := _lack(gpu, siblings):
            found.setdefault(lack, []).append((gpu, next(iter(gpu.inactive), None)))
        elif gpu.speeds and min(gpu.speeds) < _SLOWER * fastest:
            slow = f"a link runs at {min(gpu.speeds):g} GB/s, where others run at {fastest:g}"
            found.setdefault(slow, []).append((gpu, gpu.slowest))
    for what, members in found.items():
        gpu, line = members[0]
        yield f"{name_gpus([str(gpu.index) for gpu, _ in members])}: {what}", [gpu.line, *filter(None, [line])]


def _lack(gpu: GpuLinks, siblings: Sequence[GpuLinks]) -> str | None:
    most, meshed = max(len(each.speeds) for each in siblings), _MESHED.match(gpu.model)
    if not gpu.speeds:
        one_of_a_board = most or len(siblings) >= _WHOLE_BOARD or gpu.index >= len(siblings)
        return "every NVLink is inactive" if meshed and one_of_a_board else None
    # The last GPU's list may only have been cut short.
    if len(gpu.speeds) < most and (gpu.inactive or gpu is not siblings[-1]):
        return f"{len(gpu.speeds)} NVLinks are active, where other GPUs have {most}"
    if gpu.inactive and meshed and _USES_ALL.search(gpu.model) and len(siblings) >= _WHOLE_BOARD:
        return f"{len(gpu.speeds)} of {len(gpu.speeds) + len(gpu.inactive)} NVLinks are active"
    return None


NVLINK_STATUS_READER = PrintoutReader(
    name="nvlink_status",
    triggers=(r"\(UUID:",),
    opens=r"(?P<unit>GPU \d+): .* \(UUID: GPU-",
    holds=r"Link \d+: (?:[\d.]+ GB/s|<in[aA]ctive>)|NVML: .*links are in[aA]ctive",
    read=_read_nvlink_status,
)
