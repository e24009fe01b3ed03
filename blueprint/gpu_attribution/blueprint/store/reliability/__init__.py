"""Stores the daily sums and node events from which the reliability report is computed."""
