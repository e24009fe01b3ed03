"""Asks Slurm for its block topology, its nodes' states and the jobs that run on them."""

import contextlib
import re
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.settings.backends import SlurmSettings
from gpu_attribution.blueprint.core.settings.fleet import RackSettings
from gpu_attribution.blueprint.evidence.sacct import read_time
from gpu_attribution.blueprint.fleet.topology.running_jobs import classify_job, preemption_cost
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands, Controller, node_states
from gpu_attribution.engine.model.inputs import NodeState
from gpu_attribution.engine.text.hostlist import expand
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.engine.text.wording import printable, shorten
from gpu_attribution.rules.parsers.topology.formats import parse_topology
from gpu_attribution.rules.parsers.topology.model import RunningJob, Topology

_FIELDS = (
    *("JobID", "NodeList", "State", "StartTime", "BatchFlag", "Requeue", "HetJobID"),
    *("Partition", "QOS", "tres-alloc", "UserName", "Name", "Comment"),
)
_CHECKPOINT_COMMENT = re.compile(r"(?:^|[\s,;])checkpoint=([^\s,;]*)")
_GPUS = re.compile(r"gres/gpu=(\d+)")
_FIRST_VERSION_WITH_SEGMENTS, _FIRST_VERSION_WITH_YAML = "24.05", "25.05"


class SlurmRacks:
    def __init__(self, slurm: SlurmSettings, settings: RackSettings, cluster: str | None) -> None:
        self._settings, self._cluster = settings, cluster
        self._commands = Commands(slurm.model_copy(update={"timeout": settings.timeout}))
        self._controller = Controller(self._commands)

    def cluster_name(self) -> str | None:
        return self._cluster or self._controller.settings(None).get("ClusterName")

    def topology(self) -> Topology:
        try:
            shown = self._run("scontrol", "show", "topology")
        except BackendError as error:
            if "No topology information" not in str(error):
                raise
            shown = ""
        version = self._setting("SLURM_VERSION")
        if "BlockName=" in shown:
            # With --clusters, a heading comes first.
            domains = parse_topology(shown[shown.index("BlockName=") :]).domains
            enforced = not version or version >= _FIRST_VERSION_WITH_SEGMENTS
            return Topology(domains=domains, source="scontrol show topology", enforced=enforced)
        # The default topology has no blocks, but a partition may use another topology.
        if version >= _FIRST_VERSION_WITH_YAML:
            with contextlib.suppress(BackendError, ValueError):
                if domains := parse_topology(self._run("scontrol", "show", "topoconf")).domains:
                    return Topology(domains=domains, source="scontrol show topoconf", enforced=True)
        return self._read_topology_files()

    def states(self) -> dict[str, NodeState]:
        return node_states(self._commands, self._remote_cluster())

    def jobs(self) -> list[RunningJob]:
        # squeue does not escape names and comments, so a job's owner could forge rows with a predictable delimiter.
        delimiter = f"|{secrets.token_hex(6)}"
        form = ",".join(f"{name}:0{delimiter}" for name in _FIELDS)
        *values, rest = self._run("squeue", "--all", "--noheader", f"--Format={form}").split(delimiter)
        if rest.strip() or len(values) % len(_FIELDS):
            raise BackendError("squeue's output is cut short, or is not in the format that was asked for")
        rows = (
            dict(zip(_FIELDS, values[first : first + len(_FIELDS)], strict=True))
            for first in range(0, len(values), len(_FIELDS))
        )
        now = datetime.now(UTC)
        return [self._running_job(row, now) for row in rows if row["NodeList"].strip()]

    def _running_job(self, row: Mapping[str, str], now: datetime) -> RunningJob:
        nodes, gpus = expand(row["NodeList"]), _GPUS.search(row["tres-alloc"])
        checkpoint = _CHECKPOINT_COMMENT.search(row["Comment"])
        kind, interval = classify_job(
            self._settings,
            has_terminal=row["BatchFlag"] == "0",
            # Requeueing one part of a heterogeneous job stops the others too.
            restartable=row["Requeue"] == "1" and row["State"] == "RUNNING" and row["HetJobID"] in ("N/A", "0"),
            name=row["Name"],
            queues=(row["Partition"], row["QOS"]),
            checkpoint=checkpoint[1] if checkpoint else None,
        )
        ran = now - (read_time(row["StartTime"], UTC) or now)
        return RunningJob(
            id=row["JobID"].split()[-1],
            nodes=nodes,
            kind=kind,
            cost=preemption_cost(self._settings, int(gpus[1]) if gpus else len(nodes), ran, interval),
            name=shorten(printable(row["Name"]), 100),
            user=printable(row["UserName"]),
        )

    def _read_topology_files(self) -> Topology:
        """Reads the blocks from the files beside slurm.conf, which the controller may not be using."""
        if not self._remote_cluster() and (configuration := self._setting("SLURM_CONF")):
            for path in (Path(configuration).with_name(name) for name in ("topology.yaml", "topology.conf")):
                with contextlib.suppress(OSError, ValueError):
                    return Topology(domains=parse_topology(decode(path.read_bytes())).domains, source=str(path))
        return Topology()

    def _run(self, program: str, *arguments: str) -> str:
        if remote := self._remote_cluster():
            arguments = (f"--clusters={remote}", *arguments)
        return self._commands.run_once(program, *arguments)

    def _remote_cluster(self) -> str | None:
        """Returns None for the local cluster, since --clusters makes a command query the accounting database first."""
        with contextlib.suppress(BackendError):
            if self._cluster and self._controller.settings(None).get("ClusterName") == self._cluster:
                return None
        return self._cluster

    def _setting(self, name: str) -> str:
        with contextlib.suppress(BackendError):
            return self._controller.settings(self._remote_cluster()).get(name, "")
        return ""
