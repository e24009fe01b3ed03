"""Finds, in Flight Recorder dumps, the ranks that the others wait for. `parsers.dumps` reads the files."""
