"""Access control: who a caller is, what a user may see, and how a user uploads their own job's files."""
