"""Measures how fast a job ran, and finds the reasons for slowness in its own logs."""
