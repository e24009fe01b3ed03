"""A live Slurm, through its own commands."""
