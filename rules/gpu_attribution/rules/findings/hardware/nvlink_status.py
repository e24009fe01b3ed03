"""Reads `nvidia-smi nvlink --status`, and finds the GPUs that have fewer or slower links than they should."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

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
