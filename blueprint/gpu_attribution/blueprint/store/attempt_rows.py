"""What the tables hold of a diagnosis, besides its body."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    and_,
    bindparam,
    false,
    select,
)

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.corrections import DRAINS, Correction
from gpu_attribution.blueprint.core.records import Key
from gpu_attribution.blueprint.store.tables import (
    AFFECTED,
    QUIET,
    RESPONSIBLE,
    attempts,
    corrections,
    diagnoses,
)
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


class DerivedTables(Protocol):
    def record(self, connection: Connection, attempt_id: int, diagnosis: Diagnosis, values: Mapping[str, Any]) -> None:
        """`values` is the attempt's row."""

    def forget(self, connection: Connection, attempt_ids: Sequence[int]) -> None:
        """Called before attempts are deleted or diagnosed again, while their rows are as they were recorded."""


def select_records() -> Select[*tuple[Any, ...]]:
    """Columns in the order of Record's fields."""
    current = (attempts.c.diagnosis_id == diagnoses.c.id).label("current")
    query = select(diagnoses, current, attempts.c.correction_id, corrections.c.body.label("correction_body"))
    query = query.join_from(diagnoses, attempts, diagnoses.c.attempt_id == attempts.c.id)
    return query.outerjoin(corrections, corrections.c.id == attempts.c.correction_id)


def matches_key(table: Any) -> ColumnElement[bool]:
    """To be executed with `bound(key)`."""
    return and_(*(table.c[name] == bindparam(f"key_{name}") for name in Key._fields))


def key_parameters(key: Key) -> dict[str, Any]:
    return {f"key_{name}": value for name, value in key._asdict().items()}


def owned_by(user: Caller) -> ColumnElement[bool]:
    """`Caller.may_see`, for rows of `attempts`. Only a Kueue job's id begins with its account and a slash."""
    test = attempts.c.user_name == user.name if user.name else false()
    for name in user.namespaces:
        in_namespace = (attempts.c.job_id > f"{name}/") & (attempts.c.job_id < f"{name}0")
        test |= in_namespace & (attempts.c.account == name) & attempts.c.user_name.is_(None)
    return test
