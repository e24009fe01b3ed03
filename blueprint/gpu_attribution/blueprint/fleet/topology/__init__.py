"""Looks up which nodes share an NVLink domain, and their states, from the scheduler or a file."""
