"""Says of a job that has not ended whether it is still making progress."""
