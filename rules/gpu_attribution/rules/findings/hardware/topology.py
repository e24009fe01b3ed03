"""Reads `nvidia-smi topo -m`, and finds the GPUs that are worse connected than their siblings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, takewhile

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader
from gpu_attribution.rules.findings.hardware.flaws import name_gpus

# Nearest first. Up to PXB, traffic stays off the CPU.
PCIE_PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS", "SOC")
_CELL = re.compile(rf"X|NV\d{{1,2}}|C2C|{'|'.join(PCIE_PATHS)}")
# A colour code that lost its escape byte when it was pasted.
_UNDERLINE = re.compile(r"(?:\^\[|.)?\[[04]m")
# What every pair has through NVSwitches: the export models, A100, and H100 onwards.
_SWITCHED = (8, 12, 18)
# Below this, pairs differ by design, as in a V100 cube mesh.
_EVEN_MESH = 4
_SWITCHED_BOARD = 8
# Some boards have one NIC for every two GPUs.
_MOST_SIBLINGS = 0.75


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


def weak_pairs(topology: TopoMatrix) -> Iterator[tuple[str, list[PrintoutLine]]]:
    links, rows = topology.links, topology.rows
    best, worst = max(links.values(), default=0), min(links.values(), default=0)
    usual = 2 * sum(count == best for count in links.values()) >= len(links)
    # Bridged PCIe cards are linked in small groups, and not at all between them.
    meshed = (usual and best >= (_EVEN_MESH if worst else _SWITCHED[0])) or (worst and best >= _SWITCHED[0])
    if worst < best and meshed:
        weak = [gpu for gpu in rows if all(count < best for pair, count in links.items() if gpu in pair)]
        pair = min(links, key=lambda pair: links[pair])
        gpus = weak or list(pair)
        have = f"only {worst} NVLinks" if worst else "no NVLink"
        sentence = f"{name_gpus(list(map(str, gpus)))}: {have} to {'other GPUs' if weak else 'each other'}"
        yield f"{sentence}, where other pairs have {best}", [rows[gpu] for gpu in gpus]
    elif (
        len(rows) >= _SWITCHED_BOARD and worst == best and best not in _SWITCHED and _SWITCHED[0] < best < _SWITCHED[-1]
    ):
        due = min(count for count in _SWITCHED if count > best)
        yield f"every pair of GPUs has {best} NVLinks, where NVSwitches give {due}", list(rows.values())[:1]


def far_from_nics(topology: TopoMatrix) -> Iterator[tuple[str, list[PrintoutLine]]]:
    far = [gpu for gpu, path in topology.nics.items() if path not in PCIE_PATHS[:2]]
    if far and len(topology.nics) - len(far) >= _MOST_SIBLINGS * len(topology.nics):
        sentence = f"the nearest NIC is across {topology.nics[far[0]]}, where other GPUs share a PCIe switch with one"
        yield f"{name_gpus(list(map(str, far)))}: {sentence}", [topology.rows[gpu] for gpu in far]


TOPO_MATRIX_READER = PrintoutReader(
    name="gpu_topology",
    triggers=(r"GPU0[ \t]{1,8}(?:GPU1|NIC0|mlx5_|CPU Affinity)",),
    opens=r"(?:.{0,3}\[4m)?(?P<unit>GPU0)\s+(?:GPU1|NIC0|mlx5_|CPU Affinity)",
    holds=r"\w+\s+(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC)\s|Legend:|\S+ += (?:Self|Connection)|NIC Legend:|NIC\d+: ",
    keeps=r"GPU\d{1,3}\s",
    read=_read,
)
