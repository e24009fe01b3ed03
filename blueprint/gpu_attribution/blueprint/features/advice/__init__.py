"""Advice that depends on the present: whether to drain a node now, and a node's diagnosis."""
