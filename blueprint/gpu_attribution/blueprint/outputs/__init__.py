"""Where stored diagnoses are also sent."""
