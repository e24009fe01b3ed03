"""One attempt of a fictional job, the fault that is planted in it, and the writer of its logs."""

import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from operator import itemgetter
from random import Random

from gpu_attribution.blueprint.demo.clusters import GPU_ADDRESSES, GPUS_PER_TRAY, Project
from gpu_attribution.blueprint.evidence.job_file import JobFile

Writer = Callable[["LogWriter"], None]

NCCL_VERSION = "2.27.3"
DRIVER_VERSION = "580.82.07"

_SECONDS_PER_STEP = 4
_PROGRESS_LINES = 6
_STEPS_LOST_IN_RESTART = 240
# The jobs of other accounts log no checkpoints.
_STEPS_BETWEEN_SAVES = {"foundation": 500, "post-training": 1000}


@dataclass(frozen=True)
class Scenario:
    """How a job ends. Only `write` and the scheduler's record reach the engine; the rest is what it should find."""

    write: Writer
    cause: str
    state: str = "FAILED"
    seconds_after_fault: int = 45
    at_launch: bool = False
    min_nodes: int = 1
    max_nodes: int = 1024
    # With one, the job's `node` is broken. With two, so is its `distant_node`, and the verdict is ambiguous.
    broken_nodes: int = 0
    names_rank: bool = False


@dataclass(frozen=True)
class SurvivedFault:
    """A node's fault that did not end the job, and the finding that it should become."""

    write: Writer
    finding: str


@dataclass(frozen=True, kw_only=True)
class DemoJob:
    id: int = 0
    attempt: int = 1
    project: Project
    name: str
    user: str
    nodes: tuple[str, ...]
    start: datetime
    end: datetime
    scenario: Scenario
    # The node and GPU on which the scenario's fault happens.
    node: str
    gpu: int
    survived: SurvivedFault | None = None
    loki_down: bool = False
    # Nodes whose syslog does not reach Loki.
    without_syslog: frozenset[str] = frozenset()

    @property
    def fault_time(self) -> datetime:
        return self.end - timedelta(seconds=self.scenario.seconds_after_fault)

    @property
    def rank(self) -> int:
        return self.ranks_on(self.node)[self.gpu]

    @property
    def distant_node(self) -> str:
        """A node of the job that is far from the one with the fault."""
        return self.nodes[self.nodes.index(self.node) - len(self.nodes) // 2]

    @property
    def broken(self) -> tuple[str, ...]:
        return (self.node, self.distant_node)[: self.scenario.broken_nodes]

    def ranks_on(self, node: str) -> range:
        first = self.nodes.index(node) * GPUS_PER_TRAY
        return range(first, first + GPUS_PER_TRAY)

    def to_job_file(self) -> JobFile:
        return JobFile(
            id=str(self.id),
            attempt=self.attempt,
            cluster=self.project.cluster.name,
            scheduler="slurm",
            name=self.name,
            user=self.user,
            account=self.project.account,
            partition=self.project.partition,
            state=self.scenario.state,
            exit_code=int(self.scenario.state == "FAILED"),
            start=self.start,
            end=self.end,
            nodes=self.nodes,
            gpus_per_node=GPUS_PER_TRAY,
        )


def syslog_time(time: datetime) -> str:
    """`ctime` without its weekday and year, because its month is in English whatever the locale."""
    return time.ctime()[4:19]


def c10_time(time: datetime) -> str:
    return f"{time.month}{time:%d %H:%M:%S}"


class LogWriter:
    """Writes a job's output and its nodes' syslog. Lines may come in any order; `at` is in seconds after the fault."""

    def __init__(self, job: DemoJob) -> None:
        self.job = job
        self.random = Random(f"{job.id}.{job.attempt}")
        # The job's start, as an `at`.
        self.launch = (job.start - job.fault_time).total_seconds()
        self.last_step = int(-self.launch / _SECONDS_PER_STEP)
        self._tasks = {node: task for task, node in enumerate(job.nodes)}
        self._output: list[tuple[float, str]] = []
        self._syslogs: defaultdict[str, list[tuple[float, str]]] = defaultdict(list)
        self._identified_gpus: set[tuple[str, int]] = set()

    def time(self, at: float) -> datetime:
        return self.job.fault_time + timedelta(seconds=at)

    def output_text(self) -> str:
        return _in_order(self._output)

    def syslog_texts(self) -> dict[str, str]:
        return {node: _in_order(lines) for node, lines in self._syslogs.items()}

    def write_training(self, *, restarts: bool = False) -> None:
        """Writes the start-up, progress and checkpoints, optionally with a restart that the job recovers from."""
        job = self.job
        for node in job.nodes:
            self.kernel(self.launch + 1, node, f"prolog ({self.pid(node)}): drop_caches: 3")
        self.task(self.launch + 5, job.nodes[0], f"Driver Version: {DRIVER_VERSION}")
        if job.scenario.at_launch:
            return
        self.task(self.launch + 30, job.nodes[0], f"using world size: {len(job.nodes) * GPUS_PER_TRAY}")
        self.task(self.launch + 40, job.nodes[0], f"NCCL version {NCCL_VERSION}+cuda13.0")
        for line in range(1, _PROGRESS_LINES + 1):
            step = self.last_step * line // _PROGRESS_LINES - 5
            at = self.launch + step * _SECONDS_PER_STEP
            if restarts and line > _PROGRESS_LINES // 2:
                step -= _STEPS_LOST_IN_RESTART
            self.task(
                at,
                job.nodes[-1],
                f" [{self.time(at):%Y-%m-%d %H:%M:%S}] iteration {step:8}/  100000 | elapsed time per iteration (ms): "
                f"{self.random.gauss(_SECONDS_PER_STEP * 1000, 9):.1f} | lm loss: {1.8 + 9 / step**0.4:E} |",
            )
        if restarts:
            restart = "[default] Worker group FAILED. 3/3 attempts left; will restart worker group"
            self.task(self.launch * 0.45, job.node, restart)
        if every := _STEPS_BETWEEN_SAVES.get(job.project.account):
            self._write_checkpoints(every, restarts)

    def _write_checkpoints(self, every: int, restarts: bool) -> None:
        node, stall = self.job.nodes[0], self.random.uniform(15_000, 45_000)
        for step in range(every, self.last_step - 5, every):
            at = self.launch + step * _SECONDS_PER_STEP
            number = step - _STEPS_LOST_IN_RESTART * (restarts and at > self.launch * 0.45)
            saved = f"successfully saved checkpoint from iteration {number:7} to /lustre/checkpoints/{self.job.name}"
            self.task(at, node, f"  [{self.time(at):%Y-%m-%d %H:%M:%S}] {saved}")
            self.task(at, node, f"    save-checkpoint {'.' * 32}: ({stall - 20:.2f}, {stall:.2f})")

    def slurm(self, at: float, text: str) -> None:
        self._output.append((at, text))

    def task(self, at: float, node: str, text: str) -> None:
        """Writes a line with srun's task label. There is one task for each node."""
        self._output.append((at, f"{self._tasks[node]:{len(str(len(self._tasks) - 1))}}: {text}"))

    def rank(self, at: float, rank: int, text: str) -> None:
        self.task(at, self.node_of(rank), f"[rank{rank}]:{text}")

    def raised(self, at: float, rank: int, exception: str, where: str = "train_step") -> None:
        self.rank(at, rank, " Traceback (most recent call last):")
        self.rank(at, rank, '   File "/workspace/train.py", line 318, in main')
        self.rank(at, rank, f'   File "/workspace/trainer/loop.py", line {40 + 9 * len(where)}, in {where}')
        self.rank(at, rank, f" {exception}")

    def nccl(self, at: float, rank: int, file: str, text: str) -> None:
        node, gpu = self.node_of(rank), rank % GPUS_PER_TRAY
        pid = self.pid(node, gpu)
        prefix = f"[{self.time(at):%Y-%m-%d %H:%M:%S}] {node}:{pid}:{pid + 300} [{gpu}]"
        self.task(at, node, f"{prefix} {file} NCCL WARN {text}")

    def daemon(self, at: float, node: str, name: str, text: str) -> None:
        if node not in self.job.without_syslog:
            self._syslogs[node].append((at, f"{syslog_time(self.time(at))} {node} {name}: {text}"))

    def kernel(self, at: float, node: str, text: str) -> None:
        self.daemon(at, node, "kernel", text)

    def xid(self, at: float, node: str, gpu: int, code: int, text: str) -> None:
        address = GPU_ADDRESSES[gpu]
        # The driver logs a GPU's UUID and serial number before its first Xid.
        if (node, gpu) not in self._identified_gpus:
            self._identified_gpus.add((node, gpu))
            board = Random(f"{node}/{gpu}")
            self.kernel(at, node, f"NVRM: GPU at PCI:{address}: GPU-{uuid.UUID(int=board.getrandbits(128))}")
            self.kernel(at, node, f"NVRM: GPU Board Serial Number: 165{board.randrange(10**10):010}")
        self.kernel(at, node, f"NVRM: Xid (PCI:{address}): {code}, {text}")

    def node_of(self, rank: int) -> str:
        return self.job.nodes[rank // GPUS_PER_TRAY]

    def pid(self, node: str, gpu: int = -1) -> int:
        """The process id of the worker on a GPU, or else of the node's launcher."""
        return 20000 + zlib.crc32(f"{self.job.id}{node}".encode()) % 900000 + gpu


def _in_order(lines: list[tuple[float, str]]) -> str:
    return "".join(f"{text}\n" for _, text in sorted(lines, key=itemgetter(0)))
