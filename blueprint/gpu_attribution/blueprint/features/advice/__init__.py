"""Drain advice as it stands now, and the diagnosis of a node."""
