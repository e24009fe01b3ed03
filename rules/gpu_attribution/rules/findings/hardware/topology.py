"""Reads `nvidia-smi topo -m`, and finds the GPUs that are worse connected than their siblings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, takewhile

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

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
