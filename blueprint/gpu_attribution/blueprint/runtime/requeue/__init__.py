"""The opt-in requeue hook: the only part that changes a job. See docs/how-to/requeue.md."""
