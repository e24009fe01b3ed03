"""Kueue on Kubernetes. Each admission of a Workload is an attempt."""
