"""Access control: who a caller is, what a user may see, and the upload of a user's own files."""
