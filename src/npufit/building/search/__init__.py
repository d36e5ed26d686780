"""The search for the best equal model."""
