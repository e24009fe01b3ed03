"""Real servers, for the live tests."""
