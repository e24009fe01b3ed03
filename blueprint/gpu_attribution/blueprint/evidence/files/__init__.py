"""Collects evidence from files, folders, archives and standard input."""
