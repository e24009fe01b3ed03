"""Sources of evidence for a job that is named by its id."""
