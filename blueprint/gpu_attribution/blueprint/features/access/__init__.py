"""Who sees what: callers, what a user is shown, and the files that users supply."""
