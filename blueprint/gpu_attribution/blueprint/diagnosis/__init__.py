"""Produces one diagnosis, from files or from a job's id, and saves, replays and scores it."""
