"""Asks Slurm's controller about jobs, settings and node states. It forgets a job MinJobAge after the job's end."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands, cluster_option
from gpu_attribution.engine.model.inputs import NodeState, State
from gpu_attribution.engine.text.wording import printable, shorten

# For more jobs than this, one call that lists all jobs is cheaper than a call for each.
_MAX_SINGLE_LOOKUPS = 8
_RECORD = re.compile(r"^JobId=(\d+) ", re.MULTILINE)
_FIELD = re.compile(r"^   (StdOut|StdErr|JobState)=(.*)", re.MULTILINE)
_SETTING = re.compile(r"^(\w+) *= *(.*)", re.MULTILINE)
_SINFO_FORMAT = "NodeList:0|,PartitionName:0|,StateComplete:0|,Reason:0"
# A state is a base with any flags, such as idle+drain. The first row here that has one of its words decides.
_STATE_WORDS: tuple[tuple[State, set[str]], ...] = (
    ("down", {"down", "error", "future", "not_responding", "invalid_reg", "reboot_issued"}),
    ("drained", {"drain", "fail", "maintenance", "maint", "reboot_requested"}),
    ("reserved", {"reserved", "blocked", "powering_down", "power_down"}),
    ("allocated", {"allocated", "mixed", "completing"}),
    ("reserved", {"planned", "powered_down", "powering_up"}),
    ("idle", {"idle"}),
)


class Controller:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self.settings = cache(self._settings)

    def jobs(self, raw_ids: Sequence[str], cluster: str | None) -> dict[str, dict[str, str]]:
        """The output paths and state of each job that the controller still knows, by raw job id."""
        text = ""
        selections = [[raw] for raw in raw_ids] if len(raw_ids) <= _MAX_SINGLE_LOOKUPS else [[]]
        for selection in selections:
            try:
                text += self._commands.run_once("scontrol", *cluster_option(cluster), "show", "job", *selection)
            except BackendError as error:
                if "Invalid job id" not in str(error):
                    raise
        _, *parts = _RECORD.split(text)
        records = {(raw, record) for raw, record in zip(parts[::2], parts[1::2], strict=True)}
        # A job's name can forge another job's heading, so a job with two records is left out.
        seen = Counter(raw for raw, _ in records)
        return {raw: dict(_FIELD.findall(record)) for raw, record in records if seen[raw] == 1}

    def _settings(self, cluster: str | None) -> Mapping[str, str]:
        return dict(_SETTING.findall(self._commands.run_once("scontrol", *cluster_option(cluster), "show", "config")))


def node_states(commands: Commands, cluster: str | None = None) -> dict[str, NodeState]:
    """The state of every node that is in a partition. `cluster` is None for the local cluster."""
    options = (*cluster_option(cluster), "--all", "--Node", "--noheader", f"--Format={_SINFO_FORMAT}")
    states: dict[str, NodeState] = {}
    for line in commands.run_once("sinfo", *options).split("\n"):
        if len(row := line.split("|", 3)) == 4:
            node, partition, state, reason = row
            known = states.get(node) or read_state(state, reason)
            states[node] = replace(known, partitions=(*known.partitions, partition))
    return states


def read_state(text: str, reason: str) -> NodeState:
    words = re.findall(r"[a-z_]+", text.lower())
    for state, state_words in _STATE_WORDS:
        if word_found := next((word for word in words if word in state_words), None):
            if state in ("idle", "allocated"):
                return NodeState(state)
            stated = "" if reason.strip() == "none" else shorten(printable(reason.strip()), 300)
            return NodeState(state, stated or word_found.replace("_", " "))
    return NodeState("unknown")
