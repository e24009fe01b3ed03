"""Reads Flight Recorder dumps, and finds the ranks that the others wait for."""
