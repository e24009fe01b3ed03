"""A fictional NVL72 fleet: a month of jobs and their logs, for `attribution demo` to diagnose."""
