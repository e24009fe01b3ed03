"""The read-only web pages over the store."""
