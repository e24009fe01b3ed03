"""The present state of Slurm's nodes."""

import re
from dataclasses import replace

from gpu_attribution.blueprint.schedulers.slurm.commands import Commands
from gpu_attribution.engine.model.inputs import NodeState, State
from gpu_attribution.engine.text.wording import printable, shorten

_FORMAT = "NodeList:0|,PartitionName:0|,StateComplete:0|,Reason:0"
# A state is a base and any flags, such as idle+drain. The first row with one of its words decides.
_MEANINGS: tuple[tuple[State, set[str]], ...] = (
    ("down", {"down", "error", "future", "not_responding", "invalid_reg", "reboot_issued"}),
    ("drained", {"drain", "fail", "maintenance", "maint", "reboot_requested"}),
    ("reserved", {"reserved", "blocked", "powering_down", "power_down"}),
    ("allocated", {"allocated", "mixed", "completing"}),
    ("reserved", {"planned", "powered_down", "powering_up"}),
    ("idle", {"idle"}),
)


def node_states(commands: Commands, cluster: str | None = None) -> dict[str, NodeState]:
    """Of every node that is in a partition. `cluster` is None for the local one."""
    elsewhere = [f"--clusters={cluster}"] if cluster else []
    output = commands.run_once("sinfo", *elsewhere, "--all", "--Node", "--noheader", f"--Format={_FORMAT}")
    states: dict[str, NodeState] = {}
    for node, partition, state, reason in (row for line in output.split("\n") if len(row := line.split("|", 3)) == 4):
        known = states.get(node) or read_state(state, reason)
        states[node] = replace(known, partitions=(*known.partitions, partition))
    return states


def read_state(text: str, reason: str) -> NodeState:
    words = re.findall(r"[a-z_]+", text.lower())
    for state, signs in _MEANINGS:
        if sign := next((word for word in words if word in signs), None):
            if state in ("idle", "allocated"):
                return NodeState(state)
            stated = "" if reason.strip() == "none" else shorten(printable(reason.strip()), 300)
            return NodeState(state, stated or sign.replace("_", " "))
    return NodeState("unknown")
