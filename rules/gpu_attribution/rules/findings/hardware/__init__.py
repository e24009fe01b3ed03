"""Reads what diagnostic tools print, and says what in it makes a job slow."""
