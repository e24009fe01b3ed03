"""Features beyond the diagnosis itself: access control, current advice, alerts and corrections."""
