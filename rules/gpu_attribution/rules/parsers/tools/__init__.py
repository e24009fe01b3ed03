"""Parses what diagnostic tools print. `rules.findings` judges the results."""
