"""What a diagnosis would say of each simulated job, with the gaps of real evidence."""

from dataclasses import replace
from datetime import UTC, datetime
from random import Random
from typing import Any

from fleet_simulation.world import DAY, NODES_OF_A_LEAF, NODES_OF_A_RACK, RAILS, Job, World
from gpu_attribution.engine import Diagnosis, Gpu, Origin, Workload
from gpu_attribution.engine.model.sections import DeviceEvent

CLUSTER = "simulated"

_FAULTS = {
    "gpu.memory": "xid-48",
    "gpu.off_bus": "xid-79",
    "gpu.firmware": "xid-119",
    "host.down": "",
    "host.kernel": "",
}
_CAUSES = {"success": "none", "bug": "app.exception", "pointer": "app.cuda_error", "storage": "storage.unavailable"}
_BLANK: dict[str, Any] = dict.fromkeys(
    ("confidence_reasons", "responsible_ranks", "affected_nodes", "symptoms", "alternatives", "actions", "findings"), ()
) | {"coverage": (), "rules_fired": (), "ruleset": "", "summary": "", "confidence": "high", "restart": "unknown"}


def name_of(node: int) -> str:
    return f"n{node:04}"


def gpu_of(node: int, index: int) -> Gpu:
    return Gpu(pci_address=f"000{index}:01:00", uuid=f"GPU-{node:04}-{index}")


def switch_of(node: int, rail: int) -> str:
    return f"leaf-{node // NODES_OF_A_LEAF}-{rail}"


def partition_of(job: Job) -> str:
    return "large" if job.size > 16 else "batch"


def racks_of(world: World) -> dict[str, str]:
    return {name_of(node): f"rack-{node // NODES_OF_A_RACK}" for node in range(world.plan.nodes)}


def ibnetdiscover(world: World) -> str:
    lines = []
    for rail in range(RAILS):
        for node in range(world.plan.nodes):
            if not (port := node % NODES_OF_A_LEAF):
                lines.append(
                    f'Switch\t64 "S-{node:08x}{rail:08x}"\t\t# "{switch_of(node, rail)}" base port 0 lid 1 lmc 0'
                )
            guid = _guid(node, rail)
            lines.append(f'[{port + 1}]\t"H-{guid:016x}"[1]({guid:x}) \t\t# "{name_of(node)} mlx5_{rail}" lid 9 4xNDR')
    return "\n".join(lines)


def _guid(node: int, rail: int) -> int:
    return (node + 1) << 16 | rail


def diagnosis_of(world: World, job: Job, opens: int) -> Diagnosis:
    """`opens` is when the month began."""
    chance, (_, what, node, part) = Random(f"{job.id} {job.start}"), job.ending
    start, end = (datetime.fromtimestamp(opens + each, UTC) for each in (job.start, job.end))
    workload = Workload(
        id=job.id,
        attempt=job.attempt,
        cluster=CLUSTER,
        user=job.user.name,
        account=job.user.account,
        partition=partition_of(job),
        start=start,
        end=end,
        nodes=tuple(map(name_of, job.nodes)),
    )
    blind = 0 <= job.end - world.blind_from < DAY
    here = DeviceEvent(time=end, node=name_of(node), own=True)
    cause, blamed, events = _CAUSES.get(what, "unknown"), False, list[DeviceEvent]()
    if what == "fault" and not blind:
        cause, blamed = chance.choice(list(_FAULTS)), True
        events = [replace(here, kind="gpu", name=_FAULTS[cause], gpu=gpu_of(node, part))] if _FAULTS[cause] else []
    elif what == "pointer" and not blind:
        spread = 1 if job.user.name == "crasher" or chance.random() < 0.6 else RAILS
        events = [replace(here, kind="program", name="xid-31", gpu=gpu_of(node, part), spread=spread)]
    elif what == "down":
        cause, blamed = "host.down", True
    elif what == "power":
        cause, blamed, events = "gpu.power", True, [replace(here, kind="power", name="gpu-power-braking")]
    elif what in ("rdma", "dead-peer") and job.size > 1 and chance.random() < 0.9:
        cause, events = "network.transport", _retries(job, here, chance)
    return Diagnosis(
        workload=workload,
        terminal_state="pass" if what == "success" else "fail",
        sub_domain="none" if what == "success" else "hardware" if blamed else "unattributed",
        cause=cause,
        responsible_nodes=(name_of(node),) if blamed else (),
        origin=Origin(node=name_of(node), gpu=events[0].gpu if events else None, time=end) if blamed else None,
        device_events=tuple(events),
        **_BLANK,
    )


def _retries(job: Job, here: DeviceEvent, chance: Random) -> list[DeviceEvent]:
    """Its neighbours in the ring lose it, and it may lose them. Older NCCL prints no adapter, and no GID."""
    _, what, node, rail = job.ending
    place = job.nodes.index(node)
    before, after = job.nodes[place - 1], job.nodes[(place + 1) % job.size]
    pairs = [(before, node), (after, node), *([(node, after), (node, before)] if what == "rdma" else ())]
    pairs = [pair for pair in dict.fromkeys(pairs) if chance.random() < 0.6] or [chance.choice(pairs)]
    if chance.random() < 0.2:  # and a bystander gives up too
        pairs.append((after, job.nodes[(place + 2) % job.size]))
    recent = chance.random() < 0.7
    return [
        replace(
            here,
            kind="rdma",
            name="nccl-ib-retries-exhausted",
            node=name_of(reporter),
            port=f"mlx5_{rail}" if recent else None,
            peer=f"10.0.{peer // 250}.{peer % 250 + 1}",
            peer_gid=f"fe80::{peer + 1:x}:{rail:x}" if recent else None,
        )
        for reporter, peer in pairs
    ]
