"""Finds and reads evidence in files, folders, archives and standard input."""
