"""Asks Slurm's controller, which forgets a job MinJobAge after its end."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands
from gpu_attribution.engine.model.inputs import NodeState, State
from gpu_attribution.engine.text.wording import printable, shorten

# For more jobs than this, one listing of all is the cheaper call.
_MOST_ASKED_SINGLY = 8
_RECORD = re.compile(r"^JobId=(\d+) ", re.MULTILINE)
_FIELD = re.compile(r"^   (StdOut|StdErr|JobState)=(.*)", re.MULTILINE)
_SETTING = re.compile(r"^(\w+) *= *(.*)", re.MULTILINE)


class Controller:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self.settings = cache(self._settings)

    def jobs(self, raw_ids: Sequence[str], cluster: str | None) -> dict[str, dict[str, str]]:
        """By raw id, those that it still knows."""
        text = ""
        for selection in [[raw] for raw in raw_ids] if len(raw_ids) <= _MOST_ASKED_SINGLY else [[]]:
            try:
                text += self._commands.run_once("scontrol", *_on(cluster), "show", "job", *selection)
            except BackendError as error:
                if "Invalid job id" not in str(error):
                    raise
        _, *parts = _RECORD.split(text)
        records = {(raw, record) for raw, record in zip(parts[::2], parts[1::2], strict=True)}
        # A job's name can hold another job's heading.
        seen = Counter(raw for raw, _ in records)
        return {raw: dict(_FIELD.findall(record)) for raw, record in records if seen[raw] == 1}

    def _settings(self, cluster: str | None) -> Mapping[str, str]:
        return dict(_SETTING.findall(self._commands.run_once("scontrol", *_on(cluster), "show", "config")))


def _on(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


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
