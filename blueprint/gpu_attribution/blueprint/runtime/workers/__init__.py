"""Diagnoses on any number of hosts, through Procrastinate."""
