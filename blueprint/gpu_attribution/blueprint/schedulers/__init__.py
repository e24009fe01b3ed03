"""Schedulers find a job's attempts, with their windows, nodes and records: Slurm, Kueue, or a site's plug-in."""
