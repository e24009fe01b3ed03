"""Says how fast a job ran, and what in its own log made it slow."""
