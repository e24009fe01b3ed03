"""Runs Slurm's commands without a shell, with a timeout, and with times that do not depend on the caller's zone."""

import os
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from gpu_attribution.blueprint.core.connectors import BackendError, call_with_retries
from gpu_attribution.blueprint.core.settings.backends import SlurmSettings
from gpu_attribution.engine.text.wording import shorten

_ENVIRONMENT = {"TZ": "UTC", "SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0", "LC_ALL": "C"}
# Variables that would change which jobs are listed.
_IGNORED_VARIABLES = ("SACCT_", "SCONTROL_", "SINFO_", "SQUEUE_", "SLURM_CLUSTERS")


class Commands:
    def __init__(self, settings: SlurmSettings) -> None:
        self._settings = settings

    def run(self, program: str, *arguments: str, **environment: str) -> str:
        once = partial(self.run_once, program, *arguments, **environment)
        return call_with_retries(once, self._settings.retries, self._settings.timeout)

    def run_once(self, program: str, *arguments: str, **environment: str) -> str:
        folder, timeout = self._settings.bin_folder, self._settings.timeout
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_IGNORED_VARIABLES)}
        try:
            done = subprocess.run(
                [folder / program if folder else program, *arguments],
                env=inherited | _ENVIRONMENT | environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
            )
        except FileNotFoundError as error:
            place = f"in {folder}" if folder else "on PATH"
            raise BackendError(f"{program} is not {place}; run this where Slurm's commands are installed") from error
        except OSError as error:
            raise BackendError(f"cannot run {program}: {error.strerror}") from error
        except subprocess.TimeoutExpired as error:
            raise BackendError(f"{program} gave no answer in {timeout:g} s (slurm.timeout)") from error
        stderr = " ".join(done.stderr.decode(errors="replace").split())
        # sacct exits with 0 after some errors, which would look like a period in which no job ended.
        if done.returncode or ("error:" in stderr and not done.stdout.strip()):
            problem = shorten(stderr, 400) or f"exit code {done.returncode}"
            raise BackendError(f"{program} failed: {problem}", transient="Invalid" not in stderr)
        return os.fsdecode(done.stdout)

    def show_events(self, fields: Sequence[str], *selection: str) -> list[list[str]]:
        """The rows of `sacctmgr show event`. Only the last field may hold the delimiter, so put Reason there."""
        command = ("sacctmgr", "--parsable2", "--noheader", "show", "event")
        output = self.run(*command, *selection, f"format={','.join(fields)}")
        rows = (line.split("|", len(fields) - 1) for line in output.split("\n"))
        return [row for row in rows if len(row) == len(fields)]


def format_time_argument(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%S}"


def cluster_option(*clusters: str | None) -> list[str]:
    """The option that sends a command to these clusters; nothing for the local one."""
    names = ",".join(filter(None, clusters))
    return [f"--clusters={names}"] if names else []
