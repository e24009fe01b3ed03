"""The fictional fleet's clusters, the projects that use them, and a calendar of when each node is booked."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

# Large jobs take 16 trays of each rack, which leaves two spares.
SEGMENT = 16
GPU_ADDRESSES = ("0008:01:00", "0009:01:00", "0018:01:00", "0019:01:00")
GPUS_PER_TRAY = len(GPU_ADDRESSES)

_SLOT = timedelta(minutes=5)


@dataclass(frozen=True, eq=False)
class Cluster:
    name: str
    gpu_model: str
    racks: tuple[tuple[str, ...], ...]

    @property
    def nodes(self) -> list[str]:
        return [node for rack in self.racks for node in rack]

    def rack_of(self, node: str) -> int:
        return next(index for index, rack in enumerate(self.racks) if node in rack)


_TRAYS = range(1, 19)
LARGE = Cluster("basalt", "gb200", tuple(tuple(f"r{rack:02}-t{tray:02}" for tray in _TRAYS) for rack in range(1, 73)))
SMALL = Cluster("pebble", "gb300", tuple(tuple(f"node-{before + tray:02}" for tray in _TRAYS) for before in (0, 18)))
CLUSTERS = (LARGE, SMALL)


class Calendar:
    """Keeps each node's bookings as a bit mask, with one bit for every five minutes."""

    def __init__(self, origin: datetime) -> None:
        self._origin = origin
        self._taken: defaultdict[str, int] = defaultdict(int)

    def book(self, nodes: Iterable[str], start: datetime, end: datetime) -> None:
        slots = self._slots(start, end)
        for node in nodes:
            self._taken[node] |= slots

    def find(
        self, cluster: Cluster, size: int, start: datetime, end: datetime, *, near: int, including: str | None = None
    ) -> tuple[str, ...] | None:
        """Finds free nodes in whole segments, from the racks nearest to rack `near`."""
        slots, per_rack = self._slots(start, end), min(size, SEGMENT)
        found: list[str] = []
        for index in sorted(range(len(cluster.racks)), key=lambda index: abs(index - near)):
            free = [node for node in cluster.racks[index] if not self._taken[node] & slots]
            if len(free) >= per_rack:
                found += sorted(free, key=lambda node: node != including)[:per_rack]
            if len(found) == size:
                return tuple(sorted(found)) if including is None or including in found else None
        return None

    def _slots(self, start: datetime, end: datetime) -> int:
        first, last = (start - self._origin) // _SLOT, (end - self._origin) // _SLOT
        return ((1 << (last - first + 1)) - 1) << first


@dataclass(frozen=True, kw_only=True)
class Project:
    cluster: Cluster = LARGE
    account: str
    partition: str = "batch"
    names: tuple[str, ...]
    users: tuple[str, ...]
    sizes: tuple[int, ...]
    # The shortest and the longest time limit.
    hours: tuple[float, float]
    per_month: int = 0
    # The share of jobs that fail by their own fault.
    mistake_chance: float = 0


FRONTIER = Project(
    account="foundation",
    partition="reserved",
    names=("moe-1t-pretrain",),
    users=("pretrain-bot",),
    sizes=(1024,),
    hours=(12, 24),
)
PRETRAINING = Project(
    account="foundation",
    names=("dense-70b-pretrain", "moe-120b-anneal", "long-context-256k", "video-diffusion-14b"),
    users=("pretrain-bot", "scaling-01", "scaling-02"),
    sizes=(64, 64, 128, 128, 256),
    hours=(8, 24),
    per_month=50,
    mistake_chance=0.06,
)
POST_TRAINING = Project(
    account="post-training",
    names=("grpo-math-70b", "grpo-code-32b", "sft-70b-chat", "reward-model-32b", "distill-8b"),
    users=("rl-runner", "tuning-02", "tuning-05", "tuning-11"),
    sizes=(8, 16, 16, 32),
    hours=(3, 16),
    per_month=200,
    mistake_chance=0.13,
)
VISION = Project(
    account="vision",
    names=("vit-g-contrastive", "video-tokenizer", "vlm-8b-captions", "depth-finetune"),
    users=("vision-03", "vision-07", "vision-12"),
    sizes=(2, 4, 4, 8, 16),
    hours=(2, 12),
    per_month=210,
    mistake_chance=0.14,
)
ABLATIONS = Project(
    account="research",
    partition="backfill",
    names=("lr-sweep-1b", "data-mix-3b", "fp8-ablation", "router-ablation", "speech-encoder"),
    users=("sweep-runner", "research-04", "research-09", "speech-02"),
    sizes=(1, 2, 2, 4, 8),
    hours=(1, 8),
    per_month=300,
    mistake_chance=0.15,
)
EVALUATION = Project(
    account="evals",
    partition="short",
    names=("eval-reasoning", "eval-code", "eval-long-context", "export-checkpoint"),
    users=("eval-bot",),
    sizes=(1, 1, 1, 2),
    hours=(0.5, 2),
    per_month=300,
    mistake_chance=0.04,
)
DEVELOPMENT = Project(
    cluster=SMALL,
    account="research",
    partition="dev",
    names=("smoke-test", "kernel-bench", "debug-dataloader", "lora-8b", "profile-step"),
    users=("ci-runner", "research-04", "research-09", "tuning-05", "vision-07"),
    sizes=(1, 1, 1, 2, 2, 4),
    hours=(0.5, 4),
    per_month=240,
    mistake_chance=0.2,
)
PROJECTS = (PRETRAINING, POST_TRAINING, VISION, ABLATIONS, EVALUATION, DEVELOPMENT)
