"""The map of a job's nodes, each coloured by its role in the failure."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.text.wording import natural_order

_ROLE_LABELS = {"responsible": "Responsible", "affected": "Affected", "quiet": "Quiet", "unread": "Not heard from"}
# Up to this many nodes are listed by name. More are drawn as rows of cells.
_MAX_NAMED_NODES = 24
# Above this many nodes, a row whose nodes all have the most common role is only counted.
_MAX_DRAWN_NODES = 2048
_NODES_PER_ROW = 32
_MAX_RACK_NODES = 40
# The widest row that fits a narrow column, in characters. A cell is two characters wide.
_MAX_NARROW_ROW_WIDTH = 44


class MapRow(NamedTuple):
    label: str
    nodes: Sequence[str]
    has_responsible: bool


class Allocation:
    def __init__(self, diagnosis: Diagnosis) -> None:
        blamed = {*diagnosis.responsible_nodes, *diagnosis.drained_nodes}
        kernel_logs = next((entry for entry in diagnosis.coverage if entry.collector == "kernel_logs"), None)
        nodes = sorted({*diagnosis.workload.nodes, *diagnosis.affected_nodes, *blamed}, key=natural_order)
        self.is_known = bool(diagnosis.workload.nodes)
        self.labels = _ROLE_LABELS | {"responsible": "Candidate"} if diagnosis.cause == "ambiguous" else _ROLE_LABELS
        self.roles = (
            dict.fromkeys(nodes, "quiet")
            | dict.fromkeys(kernel_logs.missing_nodes if kernel_logs else (), "unread")
            | dict.fromkeys(diagnosis.affected_nodes, "affected")
            | dict.fromkeys(blamed, "responsible")
        )
        self.by_role = {role: [node for node in nodes if self.roles[node] == role] for role in _ROLE_LABELS}
        self.most_common_role = max(_ROLE_LABELS, key=lambda role: len(self.by_role[role]))

        self.named = nodes if len(nodes) <= _MAX_NAMED_NODES else []
        self.rows: list[MapRow] = []
        self.not_drawn = 0
        if not self.named:
            for label, members in _split_into_rows(nodes):
                if len(nodes) > _MAX_DRAWN_NODES and {self.roles[node] for node in members} == {self.most_common_role}:
                    self.not_drawn += len(members)
                else:
                    self.rows.append(MapRow(label, members, not blamed.isdisjoint(members)))
        self.label_width = max((len(row.label) for row in self.rows), default=0)
        self.is_wide = any(2 * len(row.nodes) + self.label_width > _MAX_NARROW_ROW_WIDTH for row in self.rows)


def _split_into_rows(nodes: Sequence[str]) -> list[tuple[str, Sequence[str]]]:
    """Names that differ only in their last number are often one rack, so they share a row where that looks right."""
    racks = group_by(nodes, lambda node: node.rstrip("0123456789"))
    if 1 < len(racks) <= len(nodes) / 4 and max(map(len, racks.values())) <= _MAX_RACK_NODES:
        return [(re.sub(r"(?<=\d)\D+$", "", stem), members) for stem, members in racks.items()]
    return [(nodes[first], nodes[first : first + _NODES_PER_ROW]) for first in range(0, len(nodes), _NODES_PER_ROW)]
