"""What the engine needs to know about particular schedulers, collectors and formats."""

from gpu_attribution.engine.model.inputs import Platforms

PLATFORMS = Platforms(
    scheduler_tags=frozenset({"slurm", "kueue"}),
    unordered_schedulers=frozenset({"kueue"}),
    pod_schedulers=frozenset({"kueue", "kubernetes"}),
    pod_line_prefixes=(b"[pod/",),  # as `kubectl logs --prefix` prints it
    job_log_collectors=frozenset({"job_files", "pod_logs"}),
    node_file_collectors=frozenset({"node_files"}),
    background_formats=frozenset({"topology"}),
)
