"""The optional requeue hook, which is the only part of Attribution that changes a job."""
