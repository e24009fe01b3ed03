"""What the tables of history hold of an attempt."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from typing import Any

from gpu_attribution.blueprint.core.durations import DAY
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.sections.devices import DeviceEvent
from gpu_attribution.rules.loading.causes import find_cause

Row = dict[str, Any]
Key = tuple[int, str, str, str]

NODE, USER, ACCOUNT, PARTITION = "node", "user", "account", "partition"

# The most nodes of each class of job. Those of one class fail about equally often.
SIZES = (1, 4, 16, 64, 256)
_LONGEST_NAME = 200


def size_class(nodes: int) -> int:
    return bisect_left(SIZES, nodes)


def group_names(user: str | None, account: str | None, partition: str | None, nodes: int) -> dict[str, str]:
    """The groups of jobs that a job is compared with."""
    size = size_class(nodes)
    return {
        USER: (user or "")[:_LONGEST_NAME],
        ACCOUNT: f"{size}:{account or ''}"[:_LONGEST_NAME],
        PARTITION: f"{size}:{partition or ''}"[:_LONGEST_NAME],
    }


def has_run(attempt: Mapping[Any, Any]) -> bool:
    return bool(attempt["started"] > 0 and attempt["state"] != "running" and attempt["node_count"])


def exposure_of(attempt: Mapping[Any, Any], nodes: Iterable[str]) -> dict[Key, tuple[int, ...]]:
    """From its row in `attempts`: jobs, seconds, the seconds in which it needed the network, and node-seconds."""
    if not has_run(attempt):
        return {}
    seconds, count = max(0, attempt["time"] - attempt["started"]), attempt["node_count"]
    amounts = (1, seconds, seconds if count > 1 else 0)
    groups = group_names(attempt["user_name"], attempt["account"], attempt["partition_name"], count)
    day = attempt["time"] - attempt["time"] % DAY
    sums = {(day, attempt["cluster"], *group): (*amounts, seconds * count) for group in groups.items()}
    return {**sums, **{(day, attempt["cluster"], NODE, node): (*amounts, seconds) for node in nodes}}


def failure_row(diagnosis: Diagnosis, attempt: Mapping[Any, Any], causes: Mapping[str, Cause]) -> Row | None:
    cause = find_cause(causes, diagnosis.cause, diagnosis.sub_domain)
    braked = any(each.kind == "power" for each in diagnosis.device_events) and diagnosis.terminal_state == "fail"
    if not has_run(attempt) or not (cause.may_be_shared or diagnosis.responsible_nodes or braked):
        return None
    origin, blamed = diagnosis.origin, diagnosis.responsible_nodes
    gpu = origin.gpu if origin and (origin.node,) == blamed else None
    roots = [node for symptom in diagnosis.symptoms if symptom.role == "root" for node in symptom.nodes]
    onset = int(origin.time.timestamp()) if origin and origin.time else attempt["time"]
    return {
        **{name: attempt[name] for name in ("cluster", "time", "started")},
        **{name: attempt[name] or "" for name in ("user_name", "account", "partition_name")},
        "onset": min(max(onset, attempt["started"]), attempt["time"]),
        "family": re.split(r"[_+]", attempt["job_id"])[0],
        "cause": diagnosis.cause,
        "nodes": ",".join(diagnosis.workload.nodes),
        "blamed": ",".join(blamed),
        "origins": ",".join(dict.fromkeys(blamed or roots)),
        "address": gpu and gpu.pci_address,
        "uuid": gpu and gpu.uuid,
    }


def event_rows(diagnosis: Diagnosis, events: Iterable[DeviceEvent], attempt: Mapping[Any, Any]) -> list[Row]:
    workload = diagnosis.workload
    common = {"cluster": attempt["cluster"], "user_name": attempt["user_name"] or attempt["account"] or ""}
    common |= {"gpu_model": workload.gpu_model, "driver_version": workload.driver_version}
    plain = ("kind", "name", "node", "summary", "count", "spread", "own", "link", "unit", "detail", "port", "peer")
    return [
        common
        | {name: getattr(event, name) for name in (*plain, "peer_gid")}
        | {"number": number, "time": int(event.time.timestamp()) if event.time else attempt["time"]}
        | {"address": event.gpu and event.gpu.pci_address}
        | {name: event.gpu and getattr(event.gpu, name) for name in ("uuid", "serial")}
        for number, event in enumerate(events)
        if event.node and attempt["started"] > 0
    ]
