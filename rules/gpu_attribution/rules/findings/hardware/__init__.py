"""Finds hardware problems in the output of diagnostic tools, and in metrics."""
