"""Parses the files that say which nodes share an NVLink domain."""
