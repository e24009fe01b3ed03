"""What the tables hold of a diagnosis, besides its body."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.corrections import DRAINS, Correction
from gpu_attribution.blueprint.store.tables import AFFECTED, QUIET, RESPONSIBLE
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.conclude.coverage import find_gaps
from gpu_attribution.engine.text.wording import printable, shorten

Values = dict[str, Any]


def attempt_values(diagnosis: Diagnosis, provisional: bool, submitted: float | None) -> Values:
    workload = diagnosis.workload
    moment = workload.end or workload.start
    seconds = (workload.end - workload.start).total_seconds() if workload.start and workload.end else 0
    texts = {"name": workload.name, "user_name": workload.user, "account": workload.account}
    return {
        **{name: text and shorten(printable(text), 500) for name, text in texts.items()},
        "partition_name": workload.partition and printable(workload.partition),
        "time": int(moment.timestamp() if moment else submitted or time.time()),
        "number": workload.attempt,
        "state": diagnosis.terminal_state,
        "cause": diagnosis.cause,
        "sub_domain": diagnosis.sub_domain,
        "confidence": diagnosis.confidence,
        "summary": diagnosis.summary,
        "provisional": provisional,
        "node_count": len(workload.nodes),
        "gpu_count": workload.gpu_count and min(workload.gpu_count, 2**31 - 1),
        "gpu_seconds": float(seconds * (workload.gpu_count or 0)),
        "responsible_nodes": ",".join(diagnosis.responsible_nodes),
        "gaps": ",".join(find_gaps(diagnosis)) if diagnosis.cause == "unknown" else "",
    }


def correction_values(said: Diagnosis, correction: Correction | None) -> Values:
    """`said` is the engine's own."""
    return {
        "correction_id": correction and int(correction.id),
        "correction": correction and correction.kind,
        "engine_cause": correction and said.cause,
        "engine_nodes": correction and ",".join(said.responsible_nodes),
    }


def node_values(diagnosis: Diagnosis, when: int) -> list[Values]:
    drained = {action.node for action in diagnosis.actions if action.kind in DRAINS and action.node}
    # Each candidate of an ambiguous verdict is to be drained, though none is named as responsible.
    roles = (
        dict.fromkeys(diagnosis.workload.nodes, QUIET)
        | dict.fromkeys(diagnosis.affected_nodes, AFFECTED)
        | dict.fromkeys((*diagnosis.responsible_nodes, *drained), RESPONSIBLE)
    )
    origin = diagnosis.origin
    gpus = {origin.node: origin.gpu.pci_address or origin.gpu.uuid} if origin and origin.gpu else {}
    return [
        {
            "node": node,
            "cluster": diagnosis.workload.cluster or "",
            "time": when,
            "role": role,
            "drain": node in drained,
            "cause": diagnosis.cause,
            "gpu": gpus.get(node),
        }
        for node, role in roles.items()
    ]


class Ledger(Protocol):
    def record(self, connection: Connection, attempt_id: int, diagnosis: Diagnosis, values: Mapping[str, Any]) -> None:
        """`values` is the attempt's row."""

    def forget(self, connection: Connection, attempt_ids: Sequence[int]) -> None:
        """Called before attempts are deleted or diagnosed again, while their rows are as they were recorded."""
