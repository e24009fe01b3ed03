"""Turns saved metric series into events."""
