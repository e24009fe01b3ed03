"""What the service offers beyond a diagnosis: access control, current advice, alerts and corrections."""
