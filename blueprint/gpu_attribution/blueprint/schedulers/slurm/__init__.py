"""Slurm, which is asked through its own commands: sacct, sacctmgr, scontrol and sinfo."""
