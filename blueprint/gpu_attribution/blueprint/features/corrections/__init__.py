"""Operators' corrections, and the tools that improve a site's rules: rediagnosis, cases and unrecognised errors."""
