"""Tells a pod's global rank, where the pod is exactly one rank and its number is that rank."""

import re
from collections.abc import Sequence

from gpu_attribution.blueprint.schedulers.kueue.objects import KubeObject, dig, gpus_of

_COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
# These start the ranks, and may number them in the order in which they arrive.
_LAUNCHER = re.compile(r"\b(?:torchrun|torch\.distributed\.(?:run|launch)|deepspeed|accelerate|mpirun|mpiexec)\b")


def index_of(pod: KubeObject) -> int | None:
    metadata = pod["metadata"]
    return _number(dig(metadata, "annotations", _COMPLETION_INDEX) or dig(metadata, "labels", _COMPLETION_INDEX))


def rank_of(pod: KubeObject, kind: str, pod_sets: Sequence[tuple[int, int]]) -> int | None:
    workers = [each for each in dig(pod, "spec", "containers") or () if gpus_of(each)]
    with_gpus = [(count, gpus) for count, gpus in pod_sets if gpus]
    if len(workers) != 1 or gpus_of(workers[0]) != 1 or any(gpus != 1 for _, gpus in with_gpus):
        return None
    [worker] = workers
    if _LAUNCHER.search(" ".join([*(worker.get("command") or ()), *(worker.get("args") or ())])):
        return None
    variables = {each["name"]: each.get("value") for each in worker.get("env") or ()}
    if kind == "PyTorchJob":
        rank = _number(variables.get("RANK"))
    elif kind in ("Job", "JobSet", "TrainJob") and not any(name.startswith("PET_") for name in variables):
        # Each Job of a set counts from 0.
        replicas = dig(pod, "metadata", "labels", "jobset.sigs.k8s.io/replicatedjob-replicas")
        rank = index_of(pod) if len(with_gpus) == 1 and replicas in (None, "1") else None
    else:
        return None
    # Beyond the number of pods, an index counts the items of a queue.
    return rank if rank is not None and rank < sum(count for count, _ in with_gpus) else None


def _number(text: object) -> int | None:
    return int(text) if isinstance(text, str) and re.fullmatch(r"[0-9]{1,9}", text) else None
