"""Adds findings and figures to a diagnosis: what slowed a job, what its hardware shows, and what it cost."""
