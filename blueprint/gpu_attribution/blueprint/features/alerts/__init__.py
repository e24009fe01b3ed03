"""Tells people of incidents and stalls, once each. See docs/alerts.md."""
