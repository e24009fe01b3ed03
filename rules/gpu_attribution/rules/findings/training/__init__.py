"""Says how much of an attempt was useful work."""
