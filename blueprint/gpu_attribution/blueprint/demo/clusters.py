"""The fleet's machines, and when each is taken."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

TRAYS_PER_RACK = 18
# Large jobs take 16 trays of each rack, which leaves two to stand in for a broken one.
SEGMENT = 16
GPU_ADDRESSES = ("0008:01:00", "0009:01:00", "0018:01:00", "0019:01:00")
GPUS_PER_TRAY = len(GPU_ADDRESSES)

_SLOT = timedelta(minutes=5)


@dataclass(frozen=True, eq=False)
class Cluster:
    name: str
    racks: tuple[tuple[str, ...], ...]

    def rack_of(self, node: str) -> int:
        return next(index for index, rack in enumerate(self.racks) if node in rack)


_TRAYS = range(1, TRAYS_PER_RACK + 1)
LARGE = Cluster("basalt", tuple(tuple(f"r{rack:02}-t{tray:02}" for tray in _TRAYS) for rack in range(1, 73)))
SMALL = Cluster("pebble", tuple(tuple(f"node-{before + tray:02}" for tray in _TRAYS) for before in (0, TRAYS_PER_RACK)))


class Calendar:
    """Each node's time is an integer with a bit for every five minutes."""

    def __init__(self, opens: datetime) -> None:
        self._opens = opens
        self._taken: defaultdict[str, int] = defaultdict(int)

    def book(self, nodes: Iterable[str], start: datetime, end: datetime) -> None:
        slots = self._slots(start, end)
        for node in nodes:
            self._taken[node] |= slots

    def find(
        self, cluster: Cluster, size: int, start: datetime, end: datetime, *, near: int, including: str | None = None
    ) -> tuple[str, ...] | None:
        """Free nodes in whole segments, from the racks nearest to rack `near`."""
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
        first, last = (start - self._opens) // _SLOT, (end - self._opens) // _SLOT
        return ((1 << (last - first + 1)) - 1) << first


@dataclass(frozen=True, kw_only=True)
class Project:
    cluster: Cluster = LARGE
    account: str
    partition: str
    names: tuple[str, ...]
    users: tuple[str, ...]
    sizes: tuple[int, ...]
    # The shortest and the longest time limit.
    hours: tuple[float, float]
    per_month: int
    # The share of jobs that fail by their own fault.
    fragility: float


FRONTIER = Project(
    account="foundation",
    partition="reserved",
    names=("moe-1t-pretrain",),
    users=("pretrain-bot",),
    sizes=(1024,),
    hours=(12, 24),
    per_month=0,
    fragility=0,
)
PRETRAINING = Project(
    account="foundation",
    partition="batch",
    names=("dense-70b-pretrain", "moe-120b-anneal", "long-context-256k", "video-diffusion-14b"),
    users=("pretrain-bot", "scaling-01", "scaling-02"),
    sizes=(64, 64, 128, 128, 256),
    hours=(8, 24),
    per_month=50,
    fragility=0.06,
)
POST_TRAINING = Project(
    account="post-training",
    partition="batch",
    names=("grpo-math-70b", "grpo-code-32b", "sft-70b-chat", "reward-model-32b", "distill-8b"),
    users=("rl-runner", "tuning-02", "tuning-05", "tuning-11"),
    sizes=(8, 16, 16, 32),
    hours=(3, 16),
    per_month=200,
    fragility=0.13,
)
VISION = Project(
    account="vision",
    partition="batch",
    names=("vit-g-contrastive", "video-tokenizer", "vlm-8b-captions", "depth-finetune"),
    users=("vision-03", "vision-07", "vision-12"),
    sizes=(2, 4, 4, 8, 16),
    hours=(2, 12),
    per_month=210,
    fragility=0.14,
)
ABLATIONS = Project(
    account="research",
    partition="backfill",
    names=("lr-sweep-1b", "data-mix-3b", "fp8-ablation", "router-ablation", "speech-encoder"),
    users=("sweep-runner", "research-04", "research-09", "speech-02"),
    sizes=(1, 2, 2, 4, 8),
    hours=(1, 8),
    per_month=300,
    fragility=0.15,
)
EVALUATION = Project(
    account="evals",
    partition="short",
    names=("eval-reasoning", "eval-code", "eval-long-context", "export-checkpoint"),
    users=("eval-bot",),
    sizes=(1, 1, 1, 2),
    hours=(0.5, 2),
    per_month=300,
    fragility=0.04,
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
    fragility=0.2,
)
PROJECTS = (PRETRAINING, POST_TRAINING, VISION, ABLATIONS, EVALUATION, DEVELOPMENT)
