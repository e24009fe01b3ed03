"""Finds the stuck rank of a job that still hangs, from py-spy's stacks and NCCL's RAS report."""
