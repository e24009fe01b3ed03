"""Counts the lines of an error storm with NumPy, without a Python call for each line."""
