"""Records the errors that a job's devices reported, and compares them with their earlier errors."""
