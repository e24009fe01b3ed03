"""Advice that depends on the present: whether a node should still be drained, and the diagnosis of a node."""
