"""Finds where secrets stand in text, for `masking`. Each finder yields the start and the end of each secret."""
