"""Logs on this machine's file systems, found by path templates."""
