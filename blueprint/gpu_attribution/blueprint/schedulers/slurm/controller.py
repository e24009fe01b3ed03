"""Asks Slurm's controller, which forgets a job MinJobAge after its end."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands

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
