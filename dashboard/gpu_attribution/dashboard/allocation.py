"""The map of a job's nodes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.text.wording import natural_order

PARTS = {"responsible": "Responsible", "affected": "Affected", "quiet": "Quiet", "unheard": "Not heard from"}

_MOST_NAMED = 24
_ROW = 32
_LONGEST_ROW = 40
# In characters of a label; a cell is as wide as two.
_NARROW_ROW = 44
# Beyond this many nodes, rows in which all are alike are only counted.
_MOST_DRAWN = 2048


@dataclass(frozen=True)
class Row:
    label: str
    nodes: Sequence[str]
    has_responsible: bool


class Allocation:
    def __init__(self, diagnosis: Diagnosis) -> None:
        drained = {action.node for action in diagnosis.actions if action.kind == "drain_node" and action.node}
        blamed = {*diagnosis.responsible_nodes, *drained}
        kernel = next((entry for entry in diagnosis.coverage if entry.collector == "kernel_logs"), None)
        self.is_known = bool(diagnosis.workload.nodes)
        nodes = sorted({*diagnosis.workload.nodes, *diagnosis.affected_nodes, *blamed}, key=natural_order)
        self.part = (
            dict.fromkeys(nodes, "quiet")
            | dict.fromkeys(kernel.missing_nodes if kernel else (), "unheard")
            | dict.fromkeys(diagnosis.affected_nodes, "affected")
            | dict.fromkeys(blamed, "responsible")
        )
        self.by_part = {part: [node for node in nodes if self.part[node] == part] for part in PARTS}
        self.named = nodes if len(nodes) <= _MOST_NAMED else []
        rows = [] if self.named else [Row(label, own, not blamed.isdisjoint(own)) for label, own in _rows(nodes)]
        commonest = max(PARTS, key=lambda part: len(self.by_part[part]))
        self.rows = [
            row for row in rows if len(nodes) <= _MOST_DRAWN or {*map(self.part.get, row.nodes)} != {commonest}
        ]
        self.not_drawn = (
            len(nodes) - sum(len(row.nodes) for row in self.rows) if rows else 0,
            PARTS[commonest].lower(),
        )
        self.label_width = max((len(row.label) for row in self.rows), default=0)
        self.is_wide = any(2 * len(row.nodes) + self.label_width > _NARROW_ROW for row in self.rows)


def _rows(nodes: Sequence[str]) -> list[tuple[str, Sequence[str]]]:
    """Names that differ only in their last number are often one rack."""
    racks = defaultdict(list)
    for node in nodes:
        racks[node.rstrip("0123456789")].append(node)
    if 1 < len(racks) <= len(nodes) / 4 and max(map(len, racks.values())) <= _LONGEST_ROW:
        return [(re.sub(r"(?<=\d)\D+$", "", stem), own) for stem, own in racks.items()]
    return [(nodes[first], nodes[first : first + _ROW]) for first in range(0, len(nodes), _ROW)]
