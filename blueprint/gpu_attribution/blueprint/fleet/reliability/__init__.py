"""Computes the fleet's interruption rates, goodput and node availability."""
