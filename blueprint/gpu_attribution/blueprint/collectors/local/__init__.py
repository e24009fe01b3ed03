"""The collectors of log files on this machine's file systems, which are found by path templates."""
