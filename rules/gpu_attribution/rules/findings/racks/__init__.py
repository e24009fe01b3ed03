"""Relates a job and its faults to the NVLink domains that it ran in."""
