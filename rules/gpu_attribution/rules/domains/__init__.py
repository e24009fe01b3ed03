"""Rules about one technology each: Kubernetes, NVLink, NCCL hangs and dumps, metrics, Megatron."""
