"""Turns streams of bytes into events, in one pass and in memory that grows with the number of ranks, not of bytes."""
