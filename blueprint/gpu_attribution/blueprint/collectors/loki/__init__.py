"""Reads the logs of a job and of its nodes from Loki. See docs/how-to/loki.md."""
