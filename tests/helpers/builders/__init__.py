"""Builders of synthetic jobs, logs and fleets."""
