"""Alerts: groups failures into incidents, and sends each incident or stall to the webhooks once."""
