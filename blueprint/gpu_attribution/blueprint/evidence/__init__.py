"""The evidence of one job: its description, its files, and the forms in which they are sent and stored."""
