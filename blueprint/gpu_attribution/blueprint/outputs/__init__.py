"""Outputs send stored diagnoses on: to a JSON lines file, to Loki, or to a site's plug-in."""
