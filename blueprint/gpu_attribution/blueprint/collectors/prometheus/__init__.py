"""Reads GPU and node metrics from a server that speaks PromQL. See docs/how-to/metrics.md."""
