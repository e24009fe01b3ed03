"""Asks Slurm or Kubernetes for its NVLink domains, its nodes' states and the jobs that run on them."""

import contextlib
import re
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.core.periods import parse_duration
from gpu_attribution.blueprint.core.settings.backends import KueueSettings, SlurmSettings
from gpu_attribution.blueprint.core.settings.fleet import RackSettings
from gpu_attribution.blueprint.evidence.sacct import read_time
from gpu_attribution.blueprint.schedulers.kueue import api as kube
from gpu_attribution.blueprint.schedulers.kueue import nodes as kueue_nodes
from gpu_attribution.blueprint.schedulers.kueue.api import KubeObject, KubernetesApi, clean_word, dig, parse_time
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands, Controller, node_states
from gpu_attribution.engine.model.inputs import NodeState
from gpu_attribution.engine.text.hostlist import expand
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.engine.text.wording import printable, shorten
from gpu_attribution.rules.parsers.topology.formats import parse_topology
from gpu_attribution.rules.parsers.topology.model import JobKind, RunningJob, Topology, group_by_domain

_INTERACTIVE = re.compile(r"interactive|jupyter|notebook|vs-?code|code-server|rstudio|sys/dashboard|tunnel|sshd", re.I)
_FIELDS = (
    *("JobID", "NodeList", "State", "StartTime", "BatchFlag", "Requeue", "HetJobID"),
    *("Partition", "QOS", "tres-alloc", "UserName", "Name", "Comment"),
)
_CHECKPOINT_COMMENT = re.compile(r"(?:^|[\s,;])checkpoint=([^\s,;]*)")
_GPUS = re.compile(r"gres/gpu=(\d+)")
_FIRST_VERSION_WITH_SEGMENTS, _FIRST_VERSION_WITH_YAML = "24.05", "25.05"
_CHECKPOINT_ANNOTATION = "gpu-attribution/checkpoint"
# Kueue puts this annotation on the pods that it places by topology.
_WORKLOAD_ANNOTATION = "kueue.x-k8s.io/workload"


def _classify_job(
    settings: RackSettings,
    *,
    has_terminal: bool,
    restartable: bool,
    name: str,
    queues: Sequence[str],
    checkpoint: str | None,
) -> tuple[JobKind, timedelta]:
    """Returns the job's kind and checkpoint interval. In doubt, a job is of a kind that is never preempted.

    `checkpoint` is what the job declares: a duration, or true.
    """
    interval = settings.checkpoint_interval
    if has_terminal or any(map(_INTERACTIVE.search, (name, *queues))) or set(queues) & set(settings.interactive):
        return "interactive", interval
    if checkpoint is None:
        checkpoints = bool(set(queues) & set(settings.checkpointing))
    elif checkpoint.lower() in ("true", "yes"):
        checkpoints = True
    else:
        try:
            interval = parse_duration(checkpoint)
        except ValueError:
            return "other", interval
        checkpoints = bool(interval)
    return "checkpointing" if checkpoints and restartable else "other", interval


def _preemption_cost(settings: RackSettings, gpus: int, ran: timedelta, interval: timedelta) -> float:
    """The GPU-hours of a restart plus the lost work: half an interval, or all of it before the first checkpoint."""
    lost_work = interval / 2 if ran >= interval else max(ran, timedelta())
    return round(gpus * ((lost_work + settings.restart_time) / timedelta(hours=1)), 2)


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
        kind, interval = _classify_job(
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
            cost=_preemption_cost(self._settings, int(gpus[1]) if gpus else len(nodes), ran, interval),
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


class KubernetesRacks:
    def __init__(self, kueue: KueueSettings, settings: RackSettings) -> None:
        self._settings = settings
        self._api = KubernetesApi(kueue.model_copy(update={"timeout": settings.timeout, "retries": 0}))

    def cluster_name(self) -> str | None:
        return self._api.cluster

    def topology(self) -> Topology:
        label = self._settings.label
        domains = group_by_domain(
            (clique, node["metadata"]["name"])
            for node in self._api.items("/api/v1/nodes", labelSelector=label)
            if (clique := dig(node, "metadata", "labels", label))
        )
        return Topology(domains=domains, source=f"the node label {label}", enforced=True)

    def states(self) -> dict[str, NodeState]:
        return kueue_nodes.node_states(self._api)

    def jobs(self) -> list[RunningJob]:
        groups: defaultdict[str, list[KubeObject]] = defaultdict(list)
        for pod in kueue_nodes.gpu_pods(self._api):
            workload = clean_word(dig(pod, "metadata", "annotations", _WORKLOAD_ANNOTATION))
            groups[f"{pod['metadata']['namespace']}/{workload or 'pod/' + pod['metadata']['name']}"].append(pod)
        return [self._running_job(name, pods) for name, pods in groups.items()]

    def _running_job(self, name: str, pods: Sequence[KubeObject]) -> RunningJob:
        """A workload checkpoints only if all of its pods do, and is interactive if any is."""
        kinds, intervals = zip(*(self._classify_pod(name, pod) for pod in pods), strict=True)
        kind = min(kinds, key=("interactive", "other", "checkpointing").index)
        now = datetime.now(UTC).timestamp()
        ran = timedelta(seconds=now - min(parse_time(dig(pod, "status", "startTime")) or now for pod in pods))
        return RunningJob(
            id=name,
            nodes=tuple(sorted({pod["spec"]["nodeName"] for pod in pods})),
            kind=kind,
            cost=_preemption_cost(self._settings, sum(kube.pod_gpus(pod) or 1 for pod in pods), ran, max(intervals)),
        )

    def _classify_pod(self, name: str, pod: KubeObject) -> tuple[JobKind, timedelta]:
        metadata, containers = pod["metadata"], dig(pod, "spec", "containers") or ()
        labels = metadata.get("labels") or {}
        queues = (dig(pod, "spec", "priorityClassName"), labels.get("kueue.x-k8s.io/priority-class"))
        return _classify_job(
            self._settings,
            has_terminal="notebook-name" in labels or any(each.get("tty") or each.get("stdin") for each in containers),
            # A pod without an owner is not recreated once it is stopped.
            restartable=bool(dig(metadata, "annotations", _WORKLOAD_ANNOTATION) and metadata.get("ownerReferences")),
            name=name,
            queues=[each for each in queues if each],
            checkpoint=dig(metadata, "annotations", _CHECKPOINT_ANNOTATION),
        )
