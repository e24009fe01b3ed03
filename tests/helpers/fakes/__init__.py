"""Fake servers and programs, for the tests that need no real one."""
