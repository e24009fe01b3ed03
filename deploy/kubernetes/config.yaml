apiVersion: v1
kind: ConfigMap
metadata:
  name: attribution
  namespace: attribution
data:
  attribution.toml: |
    scheduler = "kueue"
    timezone = "UTC"

    [kueue]
    # A part of each attempt's key: choose it before the first sweep.
    cluster = "kubernetes"

    [server]
    host = "0.0.0.0"

    [sweep]
    # A pod that comes and goes between two rounds is never seen.
    interval = "30s"
    processes = 2

    [workers]
    enabled = true

    # For nodes' kernel logs, and the logs of pods that were deleted.
    # [loki]
    # url = "http://loki-gateway.monitoring"
