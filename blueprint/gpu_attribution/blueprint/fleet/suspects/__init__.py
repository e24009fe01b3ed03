"""Finds the nodes, GPUs, links and switches that fail more often than their peers, and the failures that jobs share."""
