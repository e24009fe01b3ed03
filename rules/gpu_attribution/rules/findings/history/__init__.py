"""Notes what the hardware reported, and holds it against what it reported before."""
