"""Collectors read a job's evidence from files, Kubernetes, Loki and Prometheus. `registry.py` lists them."""
