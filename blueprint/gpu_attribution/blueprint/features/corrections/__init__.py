"""Operators' corrections, and tools to improve rules: rediagnosis, cases, unrecognised errors."""
