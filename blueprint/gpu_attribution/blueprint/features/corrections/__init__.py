"""What operators say of verdicts, and what a site learns from that."""
