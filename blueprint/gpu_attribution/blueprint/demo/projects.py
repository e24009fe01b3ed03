"""Who runs what on the fleet."""

from dataclasses import dataclass

from gpu_attribution.blueprint.demo.clusters import LARGE, SMALL, Cluster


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
