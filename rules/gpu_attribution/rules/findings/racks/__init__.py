"""Places an attempt among the NVLink domains."""
