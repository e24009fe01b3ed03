"""Tells people of incidents and stalls, once each. See docs/how-to/alerts.md."""
